"""Run an unmodified Python agent on a host that you do not trust."""
