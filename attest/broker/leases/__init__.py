"""Leases, and what they entitle their holders to."""
