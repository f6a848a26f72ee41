"""Checkpoints of the sealed `write` folders. A short job never imports this package."""
