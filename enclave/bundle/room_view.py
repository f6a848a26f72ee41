"""The room's view of a bundle: a few of the agent's folders, and files of its own over them.

Staged, the view is a bundle like any other, so every backend launches and measures it as one.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from enclave.bundle import index
from enclave.bundle.index import FOLDER, Entry, is_within, parents
from enclave.bundle.read import altered
from enclave.config import Agent, BundleConfig, Exec, Limits, Sgx
from enclave.contract import layout
from enclave.contract.rooms import SNIPPET_NAME
from enclave.guest import importer

# A manifest can put no folder of its own in any of these.
_SHARED_FOLDERS = ("/bin", "/usr", layout.GLIBC_FOLDER, layout.GUEST_FOLDER)
_SHARED_IN_ETC = """ld.so.cache nsswitch.conf passwd group services protocols mime.types os-release
    localtime timezone hostname shells"""
_SHARED_FILES = {
    *(f"/etc/{name}" for name in _SHARED_IN_ETC.split()),
    *(
        f"{importer.MODULES}/{layer}.{part}"
        for layer in ("stdlib", "packages", "guest")
        for part in ("pack", "index")
    ),
}
_OWN_PROCESSES = 1  # the room's server, which forks the worker
_OWN_UNDER_GRAMINE = 8  # with Gramine's threads in both processes


def room_config(config: BundleConfig, limits: Exec) -> BundleConfig:
    """Return the room's configuration: no files, network rules, secrets, arguments or variables."""
    gramine, sgx = config.gramine, Sgx(edmm=config.enclave_settings.edmm)
    own = _OWN_UNDER_GRAMINE if config.is_for_gramine else _OWN_PROCESSES
    backend = "gramine-sgx" if config.is_for_gramine else config.agent.backend
    return BundleConfig(
        agent=Agent(config.agent.name, SNIPPET_NAME, backend=backend),
        broker=config.broker,
        limits=Limits(
            memory=limits.memory, cpus=config.limits.cpus, processes=limits.processes + own
        ),
        tpm=False,
        gramine=gramine and replace(gramine, sgx=sgx),
        exec=replace(limits, measurement=""),
        sgx=sgx,
    )


def room_entries(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Each entry of the room, by its path in the bundle."""
    shared, own = {}, {}
    for entry in entries:
        if entry.path.startswith(f"{index.ROOM}/"):
            own[entry.path] = replace(entry, path=entry.path.removeprefix(index.ROOM))
        elif entry.path in _SHARED_FILES or any(is_within(entry.path, f) for f in _SHARED_FOLDERS):
            shared[entry.path] = entry
    covered = {entry.path for entry in own.values()}
    return {path: entry for path, entry in shared.items() if path not in covered} | own


def link_room(copy: Path, entries: Iterable[Entry]) -> list[str]:
    """Hard-link the room's tree beside the agent's. Return the paths to fingerprint."""
    from enclave.bundle.archive import set_metadata  # tarfile stays off the path of later runs

    view, root = room_entries(entries), copy / "room" / "root"
    if not getattr(view.get(index.ROOM + layout.CONFIG), "sha256", ""):
        raise altered("its room has no configuration")
    folders = {entry.path for entry in view.values() if entry.mode == FOLDER}
    folders = {"", *folders, *(each for entry in view.values() for each in parents(entry.path))}
    for folder in sorted(folders):
        os.makedirs(f"{root}{folder}")
    for source, entry in view.items():
        if entry.mode != FOLDER:
            os.link(f"{copy}/root{source}", f"{root}{entry.path}")
    for folder in folders:
        set_metadata(f"{root}{folder}", FOLDER)
    root.with_name("measured").write_bytes(msgspec.json.encode((list(view.values()), [])))
    root.with_name("digest").write_text(index.measure(index.encode_index(view.values())))
    return ["room/measured", "room/digest", *(f"room/root{folder}" for folder in sorted(folders))]
