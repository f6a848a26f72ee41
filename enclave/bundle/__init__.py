"""The format of a bundle: reading one, comparing two, and staging one for a run."""
