"""The version, written here because importing `importlib.metadata` would slow every run."""

VERSION = "0.1.0"
