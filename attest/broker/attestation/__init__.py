"""Enrolling hosts, and attesting enclaves."""
