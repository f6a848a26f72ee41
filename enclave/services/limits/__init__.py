"""The limits that the runner keeps itself, beside the jail's. See docs/limits.md."""
