"""The room's view of a bundle: a few of the agent's folders, and files of its own over them.

Staged, the view is a bundle like any other, so every backend launches and measures it as one.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from enclave.bundle import index
from enclave.bundle.index import FOLDER, Entry, is_within, parents
from enclave.bundle.read import altered
from enclave.bundle.stage import StagedBundle
from enclave.config import Agent, BundleConfig, Exec, Limits, Sgx
from enclave.contract import layout
from enclave.contract.rooms import SNIPPET_NAME
from enclave.guest import importer

# A manifest can put no folder of its own in any of these.
_SHARED_FOLDERS = ("/bin", "/usr", layout.GLIBC_FOLDER, layout.GUEST_FOLDER)
_SHARED_FILES = {
    *(f"/etc/{name}" for name in ("ld.so.cache", "nsswitch.conf", "passwd", "group", "services")),
    *(
        f"{importer.MODULES}/{layer}.{part}"
        for layer in ("stdlib", "packages", "guest")
        for part in ("pack", "index")
    ),
}
_OWN_PROCESSES, _OWN_UNDER_GRAMINE = 1, 8  # the keeper; and Gramine's threads in both processes


def room_config(config: BundleConfig, terms: Exec) -> BundleConfig:
    """No files, network rules, secrets, arguments or variables."""
    gramine = config.gramine
    own = _OWN_UNDER_GRAMINE if gramine else _OWN_PROCESSES
    return BundleConfig(
        agent=Agent(config.agent.name, SNIPPET_NAME),
        broker=config.broker,
        limits=Limits(
            memory=terms.memory, cpus=config.limits.cpus, processes=terms.processes + own
        ),
        tpm=False,
        gramine=gramine and msgspec.structs.replace(gramine, sgx=Sgx(edmm=gramine.sgx.edmm)),
        exec=msgspec.structs.replace(terms, measurement=""),
    )


def room_entries(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Each entry of the room, by its path in the bundle."""
    shared, own = {}, {}
    for entry in entries:
        if entry.path.startswith(f"{index.ROOM}/"):
            own[entry.path] = _moved(entry, entry.path.removeprefix(index.ROOM))
        elif entry.path in _SHARED_FILES or any(is_within(entry.path, f) for f in _SHARED_FOLDERS):
            shared[entry.path] = entry
    covered = {entry.path for entry in own.values()}
    return {path: entry for path, entry in shared.items() if path not in covered} | own


def link_room(copy: Path, entries: Iterable[Entry]) -> list[str]:
    """Make the room's tree beside the agent's, of the same inodes. Return what to seal."""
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
    for folder in folders:  # neither the umask nor the time of staging may show in a room
        os.chmod(f"{root}{folder}", 0o755)  # noqa: S103
        os.utime(f"{root}{folder}", (index.MTIME, index.MTIME))
    root.with_name("measured").write_bytes(msgspec.json.encode((list(view.values()), [])))
    root.with_name("digest").write_text(index.measure(index.encode_index(view.values())))
    return ["room/measured", "room/digest", *(f"room/root{folder}" for folder in sorted(folders))]


def staged_room(bundle: StagedBundle) -> StagedBundle:
    folder = bundle.root.with_name("room")
    config = index.decode_config(bundle.read(index.ROOM + layout.CONFIG))
    return StagedBundle((folder / "digest").read_text(), config, folder / "root")


def _moved(entry: Entry, path: str) -> Entry:
    return msgspec.structs.replace(entry, path=path)
