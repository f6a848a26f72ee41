"""Where the values of secrets come from: the broker's store, or Vault."""
