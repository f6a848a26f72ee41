"""The only way out of a jail: TCP to the hosts and ports in the manifest."""
