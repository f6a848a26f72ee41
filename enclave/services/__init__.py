"""What a run is given while it lasts: a network, limits, clean rooms and sealed files."""
