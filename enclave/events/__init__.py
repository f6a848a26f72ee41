"""What happens in a run: its denials, its audit stream, its ending and its report."""
