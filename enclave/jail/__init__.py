"""Confinement of one program: namespaces, an empty root, a system call filter and limits."""
