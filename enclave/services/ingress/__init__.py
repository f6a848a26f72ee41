"""Carries callers' connections from a published port of the host into the jail."""
