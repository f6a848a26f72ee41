"""The broker's audit log."""
