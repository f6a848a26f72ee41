"""The one byte stream between a VM and its host. Each end reads it as hostile input."""
