"""The host's choices about a VM. A grant pins those that matter, so none can weaken a run."""

import os

import msgspec


class VmOptions(msgspec.Struct, frozen=True, kw_only=True):
    """For `Runner(backend="vm", vm=...)`. Each is the option `--vm-NAME` of `enclave run`."""

    at: str | None = None  # HOST or HOST:PORT of a VM that has booted the image and waits
    image: str | os.PathLike[str] | None = None  # as `enclave export vm` wrote it
    firmware: str | os.PathLike[str] | None = None
    cpu: str | None = None  # qemu's model of the processor, on SEV-SNP
    cpus: int | None = None
    memory: int | None = None  # MiB
