"""What an attester presents, and what any TEE's verifier makes of it. No I/O."""
