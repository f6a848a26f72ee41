"""Resolves, locks and installs the Python packages of an agent."""
