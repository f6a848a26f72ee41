"""Carries sealed files between the host's folders and a guest."""
