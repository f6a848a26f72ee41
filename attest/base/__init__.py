"""Plumbing that the rest shares, one of each: files, TOML, URLs, HTTP and rate limits."""
