"""What an attester presents, and the checks that tie it to one challenge and key. No I/O."""
