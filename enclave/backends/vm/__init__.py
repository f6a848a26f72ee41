"""The VM backend: the image on this machine, and how qemu boots it."""
