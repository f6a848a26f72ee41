"""Keeps a service going on this host: across builds, and after a run that was killed."""
