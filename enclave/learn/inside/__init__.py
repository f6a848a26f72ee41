"""Scripts that are copied into a learning run's jail. No bundle holds them."""
