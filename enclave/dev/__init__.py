"""`--dev`: owner and host on one machine. The whole handshake runs, and hides nothing."""
