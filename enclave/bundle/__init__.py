"""Bundles: building one, reading one, and staging one for a run."""
