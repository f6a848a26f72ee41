"""What the guest and the host agree on: paths, addresses, messages and the sealed format."""
