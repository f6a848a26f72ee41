"""Builds wheels from source, with locked backends that run in the jail."""
