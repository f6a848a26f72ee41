"""Builds the one image in which every agent runs on a confidential VM.

    inputs     Debian's packages and the wheels, each named by its hash
    system     those unpacked: the build's tools, the root without our code, and the initrd
    assembly   our code added, the root's hash tree, the unified kernel images, and the disk

Only the first uses the network. Every tool that writes a byte of the image is among the inputs, so
the result does not depend on the machine that builds it. No step needs root.
"""

from enclave.builder.vm.cache import cached_image

__all__ = ["cached_image"]
