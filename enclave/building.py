"""`enclave.build`: a bundle for the owner's broker, or for the development one."""

import os
from collections.abc import Callable
from pathlib import Path

from attest.errors import BadInput
from attest.identity import BrokerIdentity
from enclave.bundle.build import Built
from enclave.bundle.build import build as build_bundle
from enclave.dev.building import build_for_development

PathLike = str | os.PathLike[str]


async def build(
    manifest: PathLike,
    output: PathLike,
    *,
    broker: PathLike | None = None,
    dev: bool = False,
    locked: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Built:
    """Package an agent. `broker` is the path of the identity.json to pin."""
    if dev == (broker is not None):
        raise BadInput(
            "A bundle pins exactly one broker.",
            "Give --dev, or --broker identity.json (dev=True, or broker=PATH).",
        )
    if broker is None:
        return await build_for_development(
            Path(manifest), Path(output), locked=locked, progress=progress
        )
    identity = BrokerIdentity.load(Path(broker))
    return await build_bundle(
        Path(manifest), Path(output), broker=identity, locked=locked, progress=progress
    )
