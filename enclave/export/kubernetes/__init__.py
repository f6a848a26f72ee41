"""The objects that run a bundle, and its broker, on Kubernetes. None of them holds a secret."""
