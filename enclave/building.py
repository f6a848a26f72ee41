"""`enclave.build`: a bundle for the owner's broker, or for the development one."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from attest.errors import BadInput
from attest.identity import BrokerIdentity
from enclave.backends import DEFAULT, get_backend
from enclave.backends.seam import Backend, Signing
from enclave.base.home import state_folder
from enclave.builder.build import Built
from enclave.builder.build import build as build_bundle
from enclave.dev.home import DevelopmentHome
from enclave.manifest import load_manifest

PathLike = str | os.PathLike[str]


async def build(
    manifest: PathLike,
    output: PathLike,
    *,
    broker: PathLike | None = None,
    dev: bool = False,
    backend: str | None = None,
    gramine: bool = False,
    signing_key: PathLike | None = None,
    signature: PathLike | None = None,
    public_key: PathLike | None = None,
    locked: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Built:
    """Package an agent. `broker` is the path of the identity.json to pin.

    It is packaged for `backend`. `gramine` stands for "gramine-sgx", whose bundles can also be
    rehearsed. Its enclave is signed with `signing_key`, or takes the `signature` that
    `public_key`'s holder made of an earlier build's `signing_request`, or gets a throwaway key.
    """
    if dev == (broker is not None):
        raise BadInput(
            "A bundle pins exactly one broker.",
            "Give --dev, or --broker identity.json (dev=True, or broker=PATH).",
        )
    files = [None if path is None else Path(path) for path in (signing_key, signature, public_key)]
    if broker and not (backend or gramine):
        backend = backend_for(Path(manifest), Path(broker))
    name = chosen_backend(backend, gramine=gramine, signed=any(files)).name
    home = DevelopmentHome(state_folder())
    if broker is None:
        identity = await asyncio.to_thread(home.identity)
        files.append(home.signing_key)
    else:
        identity = BrokerIdentity.load(Path(broker))
    built = await build_bundle(
        Path(manifest),
        Path(output),
        broker=identity,
        backend=name,
        signing=Signing(*files),
        locked=locked,
        progress=progress,
    )
    if broker is None:
        home.remember(built.measurement, built.config)
    return built


def backend_for(manifest: Path, broker: Path) -> str | None:
    """The manifest's backend, if this broker would refuse a rehearsal of it."""
    return None if BrokerIdentity.load(broker).simulated else load_manifest(manifest).agent.backend


def chosen_backend(name: str | None, *, gramine: bool, signed: bool) -> Backend:
    """Return the backend that a build's options choose, if those options agree."""
    if name and gramine:
        raise BadInput("A bundle is packaged for one backend.", "Give --gramine or --backend.")
    backend = get_backend("gramine-sgx" if gramine else name or DEFAULT)
    if signed and not backend.signing_request_bytes:
        raise BadInput("Only an enclave for Gramine is signed.", "Add --gramine (gramine=True).")
    return backend
