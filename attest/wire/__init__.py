"""What the guest and the broker must agree on, byte for byte."""
