"""What an enclave costs an agent, measured against a plain container."""
