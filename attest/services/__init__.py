"""Checking which attested agent answers at an address."""
