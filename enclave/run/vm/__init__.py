"""The host of a VM: it boots or reaches one, sends it the bundle, and carries its bytes."""
