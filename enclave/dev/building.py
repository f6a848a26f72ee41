"""Builds for the development broker, which allows exactly what is built here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from enclave.backends.gramine.sigstruct import Signer, key_signer
from enclave.base.home import state_folder
from enclave.base.leftovers import temporary_folder
from enclave.builder.build import Built, build
from enclave.dev.home import DevelopmentHome
from enclave.manifest import Manifest, load_manifest

Progress = Callable[[str], None] | None


async def build_for_development(
    manifest: Path | Manifest,
    output: Path,
    *,
    gramine: bool = False,
    signer: Signer | None = None,
    locked: bool = False,
    progress: Progress = None,
) -> Built:
    home = DevelopmentHome(state_folder())
    identity = await asyncio.to_thread(home.identity)
    if gramine and not signer:
        signer = await asyncio.to_thread(lambda: key_signer(home.signing_key()))
    built = await build(
        manifest, output, broker=identity, signer=signer, locked=locked, progress=progress
    )
    home.remember(built.measurement, built.config)
    return built


@asynccontextmanager
async def built_for_one_run(
    path: Path, progress: Progress, *, gramine: bool
) -> AsyncIterator[tuple[Built, dict[str, Path]]]:
    """Yield the bundle, and the host folders that its manifest names."""
    manifest = load_manifest(path)
    with temporary_folder("enclave-") as folder:
        output = folder / "run.bundle"
        built = await build_for_development(manifest, output, gramine=gramine, progress=progress)
        yield built, dict(manifest.host_folders)
