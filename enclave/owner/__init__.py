"""What the owner does away from the host: seal, unseal, and read receipts."""
