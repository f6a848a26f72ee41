"""Checks an expense claim, and waits for a manager's decision."""
