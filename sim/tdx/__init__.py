"""A simulated trust domain: real TDX formats, on a platform of the simulated Intel."""
