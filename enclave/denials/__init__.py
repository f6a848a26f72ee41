"""What a run was refused, who saw it, and what would allow it."""
