"""The `enclave` command: one module for each subcommand."""
