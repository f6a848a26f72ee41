"""What hosts and other services use to talk to a broker."""
