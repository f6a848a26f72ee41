"""A verified receipt, for people to read."""
