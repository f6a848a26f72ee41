"""The limits that the runner enforces itself, beside the jail's. See docs/reference/limits.md."""
