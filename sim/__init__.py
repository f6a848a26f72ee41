"""Stand-ins for hardware and services. Nothing here protects against the host."""
