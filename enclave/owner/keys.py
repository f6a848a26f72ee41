"""The owner's age key. It never leaves the owner's machine, and no enclave or broker gets it."""

import hmac
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import pyrage

from attest.base.files import read_limited, sync_folder, write_whole
from attest.base.text import as_text
from attest.errors import BadInput
from enclave.base.home import make_private, state_folder
from enclave.contract.sealed.archive import Label
from enclave.contract.sealed.envelope import new_key

MAX_KEY_FILE_BYTES = 64 * 1024


def default_key_file(home: Path | None = None) -> Path:
    """Where the owner's key is kept unless `--key` names another."""
    return (home or state_folder()) / "owner" / "age.key"


def create_key_file(path: Path) -> bool:
    """Make a key unless one exists, and say whether we did. Of racing commands, one wins."""
    if os.path.lexists(path):
        return False
    make_private(path.parent.parent)
    fresh = make_private(path.parent) / f".{os.urandom(6).hex()}"
    key = OwnerKey([new_key()])
    write_whole(fresh, f"# public key: {key.recipient}\n{key.identities[0]}\n".encode(), 0o600)
    try:
        os.link(fresh, path)
    except FileExistsError:
        return False
    finally:
        fresh.unlink()
    sync_folder(path.parent)  # losing the key would lose every file that it seals
    return True


class OwnerKey:
    """The owner's age identities. New files are sealed to the first; all open old files."""

    def __init__(self, identities: Sequence[str]) -> None:
        parsed = [pyrage.x25519.Identity.from_str(each) for each in identities]
        self.identities = [str(each) for each in parsed]
        self.recipient = str(parsed[0].to_public())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file like those that `age-keygen` writes."""
        data = read_limited(path, MAX_KEY_FILE_BYTES, "the owner's key")
        try:
            lines = [line.strip() for line in as_text(data, str(path)).splitlines()]
            return cls([line for line in lines if line and not line.startswith("#")])
        except (BadInput, pyrage.IdentityError, IndexError):
            raise BadInput(
                f"{path} is not an age key file.",
                "Give one that `age-keygen -o FILE` wrote: lines that start with AGE-SECRET-KEY-1.",
            ) from None

    def new_label(self) -> Label:
        key = new_key()
        return {"key": key, "mark": _mark(self.identities[0], key)}

    def has_sealed(self, label: Label) -> bool:
        """Whether this key sealed the file. Anyone can encrypt to it, so only the mark tells."""
        given = ascii(label.get("mark"))
        marks = (ascii(_mark(each, label["key"])) for each in self.identities)
        return any(hmac.compare_digest(given, mark) for mark in marks)


def _mark(identity: str, file_key: str) -> str:
    text = f"enclave-runner seal {file_key}".encode(errors="backslashreplace")
    return hmac.digest(identity.encode(), text, "sha256").hex()
