"""Trust decisions and the key service."""
