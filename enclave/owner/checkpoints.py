"""The owner's side of checkpoints: their keys, and opening one from the host's folder."""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from attest.base.files import read_limited, read_text
from attest.broker.admin.states import Signed
from attest.broker.store.states import Checkpoint, State
from attest.errors import BadInput, Refused
from attest.identity import BrokerIdentity
from attest.wire import keys, statements
from attest.wire.checkpoints import COMMITTED
from attest.wire.encoding import unb64url
from enclave.contract.sealed import MAX_CHECKPOINT_FILE_BYTES, checkpoint
from enclave.contract.sealed.checkpoint import PackRef, Record
from enclave.contract.sealed.restoring import Entry, Files, restore
from enclave.owner.keys import OwnerKey
from enclave.owner.opening import Unsealed, as_problems, mark_unverified, new_folder
from enclave.services.sealed.files import STATE_SUFFIX, STATEMENT_FILE, state_folder_name

_MAX_STATEMENT_BYTES = 64 * 1024


def chosen(state: State, number: int | None) -> Checkpoint:
    """The checkpoint with this number, or else the current one."""
    if not state.head:
        raise BadInput("It has no checkpoint.", "A job that ends before its first leaves none.")
    for each in reversed(state.history):
        if number in (None, each.number):
            return each
    kept = ", ".join(str(each.number) for each in state.history)
    raise BadInput(f"Checkpoint {number} is not kept.", f"Choose from: {kept}.")


def key_of(committed: Checkpoint, owner: OwnerKey) -> str:
    """The key that opens this checkpoint alone."""
    with as_problems(f"checkpoint {committed.number}"):
        return checkpoint.open_key(committed.sealed_key, committed.lease, owner.identities)


def statement_in(source: Path, job: str) -> tuple[str, Signed] | None:
    """The host's copy of the broker's last word on this job's state. It is not verified."""
    for folder in [source, *sorted(source.glob(f"*{STATE_SUFFIX}"))]:
        if not (folder / STATEMENT_FILE).is_file():
            continue
        text = read_text(folder / STATEMENT_FILE, _MAX_STATEMENT_BYTES, "the commitment").strip()
        try:
            signed = msgspec.convert(json.loads(unb64url(text.split(".")[1])), Signed)
        except (ValueError, IndexError, RecursionError):
            continue
        if job in (signed.job, signed.state):
            return text, signed
    return None


def require_signed(statement: str, broker: BrokerIdentity) -> None:
    """Refuse a statement that is not this broker's. That does not show that it is the latest."""
    try:
        statements.verify(COMMITTED, statement, keys.from_jwk(broker.statement_key))
    except ValueError as error:
        raise Refused("bad-checkpoint", f"The broker did not commit it: {error}.") from None


def unseal_checkpoint(
    source: Path,
    state: str,
    committed: Checkpoint,
    owner: OwnerKey,
    folder: Path,
    path: str | None = None,
    *,
    verified: bool = True,
) -> Unsealed:
    """Open the folder `path` of a checkpoint, from the host's folder `source` or its state's.

    `folder` appears whole, once all has been checked, or not at all.
    """
    inner = source / state_folder_name(state)
    place, what = inner if inner.is_dir() else source, f"checkpoint {committed.number}"

    def read(name: str) -> bytes:
        if "/" in name or not os.path.isfile(place / name):
            cause = f"{place} lacks all or part of {what}: there is no {name[:100]!r}."
            remedy = f"Copy the host's {inner.name} whole, or give an earlier --checkpoint."
            raise Refused("checkpoint-missing", cause, remedy)
        return read_limited(place / name, MAX_CHECKPOINT_FILE_BYTES, "the checkpoint's file")

    def live(packs: Iterable[PackRef]) -> Iterator[Record]:
        for pack in packs:
            records = checkpoint.open_pack(pack, read(f"{pack.name}.pack"))
            yield from (record for record, is_live in records if is_live)

    key = key_of(committed, owner)
    with as_problems(what):
        root = checkpoint.open_root(committed.name, read(f"{committed.name}.root"), [key])
        path = os.path.normpath(path) if path else None
        if path not in root.folders and (path or len(root.folders) != 1):
            have = ", ".join(map(ascii, root.folders))
            raise BadInput(f"The checkpoint has these folders: {have}.", "Choose one with --path.")
        with new_folder(folder, 0) as partial:
            top, files = os.fsencode(path or root.folders[0]), _PlainFiles(partial)
            restore(live(root.entries), live(root.blocks), {top: os.fsencode(partial)}, files)
            if not verified:
                mark_unverified(partial, "no broker vouches for this checkpoint")
    return Unsealed(files.count, files.bytes, tuple(files.links))


class _PlainFiles(Files):
    """Makes what `unseal` makes of an output: private files and folders, and no symbolic link."""

    def __init__(self, top: Path) -> None:
        self._top = os.fsencode(top)
        self.count = self.bytes = 0
        self.links: list[str] = []

    def make(self, path: bytes, entry: Entry) -> None:
        if stat.S_ISLNK(entry.mode):
            self.links.append(f"{os.fsdecode(path[len(self._top) + 1 :])} is a link")
            return
        super().make(path, entry)
        if stat.S_ISREG(entry.mode):
            self.count, self.bytes = self.count + 1, self.bytes + entry.size

    def link(self, path: bytes, existing: bytes) -> None:
        super().link(path, existing)
        self.count += 1

    def finish(self, path: bytes, entry: Entry) -> None:
        if not stat.S_ISLNK(entry.mode):
            mode = 0o700 if stat.S_ISDIR(entry.mode) else 0o600 | entry.mode & 0o100
            super().finish(path, entry._replace(mode=mode))
