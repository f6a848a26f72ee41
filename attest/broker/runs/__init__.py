"""Jobs, the record of each run, its closing and its receipt."""
