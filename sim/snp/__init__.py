"""A simulated AMD and its chips: real SEV-SNP formats, under a root that is not AMD's."""
