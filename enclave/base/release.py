"""Spelled out, because importing `importlib.metadata` would slow every build and run."""

VERSION = "0.1.0"
