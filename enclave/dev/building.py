"""Builds for the development broker, which allows exactly what is built here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from enclave.backends import DEFAULT
from enclave.backends.seam import Signing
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
    backend: str = DEFAULT,
    signing: Signing | None = None,
    locked: bool = False,
    progress: Progress = None,
) -> Built:
    home = DevelopmentHome(state_folder())
    identity = await asyncio.to_thread(home.identity)
    built = await build(
        manifest,
        output,
        broker=identity,
        backend=backend,
        signing=replace(signing or Signing(), default_key=home.signing_key),
        locked=locked,
        progress=progress,
    )
    home.remember(built.measurement, built.config)
    return built


@asynccontextmanager
async def built_for_one_run(
    path: Path, progress: Progress, *, backend: str
) -> AsyncIterator[tuple[Built, dict[str, Path]]]:
    """Yield the bundle, and the host folders that its manifest names."""
    manifest = load_manifest(path)
    with temporary_folder("enclave-") as folder:
        output = folder / "run.bundle"
        built = await build_for_development(manifest, output, backend=backend, progress=progress)
        yield built, dict(manifest.host_folders)
