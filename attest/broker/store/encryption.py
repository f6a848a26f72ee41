"""Encryption at rest: AES-256-GCM under a master key that is never in the store."""

import hashlib
import os
import re
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from attest.base.files import read_text, sync_folder, write_whole
from attest.broker.store.schema import Queries, put_setting, setting
from attest.errors import BadInput, Unavailable
from attest.wire.encoding import unb64
from attest.wire.keys import CURVE

KEY_VARIABLE = "ENCLAVE_MASTER_KEY"
FILE_VARIABLE = "ENCLAVE_MASTER_KEY_FILE"
MAX_KEY_FILE_BYTES = 4096
KEY_BYTES = 32
_NONCE_BYTES = 12
_KEY_LIKE = re.compile(r"(([0-9a-fA-F]{64}|[\w+/-]{43}=|[\w-]{43})[,\s]*)+")


def key_id(key: bytes) -> str:
    """The name by which the store refers to a master key."""
    return hashlib.sha256(b"enclave-runner master key\0" + key).hexdigest()[:16]


class MasterKeys:
    """The owner's keys, newest first. The store names the one in use."""

    def __init__(self, folder: Path, *, own_key: bool = False) -> None:
        environment = {} if own_key else os.environ
        self.own_file = folder / "master.key"  # used when the owner supplies none
        self._given = environment.get(KEY_VARIABLE, "")
        self._given_file = environment.get(FILE_VARIABLE, "")
        self._ciphers: dict[str, AESGCM] = {}

    def supplied(self) -> list[bytes]:
        if self._given:
            return _parse(self._given, KEY_VARIABLE)
        if _KEY_LIKE.fullmatch(self._given_file) and not os.path.exists(self._given_file):
            # The error for a missing file would quote it.
            raise BadInput(f"{FILE_VARIABLE} holds a key, not a path.", f"Use {KEY_VARIABLE}.")
        return _read(Path(self._given_file)) if self._given_file else []

    def own(self) -> list[bytes]:
        return _read(self.own_file) if os.path.exists(self.own_file) else []

    def put(self, db: Queries, label: str, value: bytes) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        # The label is authenticated, so that one row cannot be passed off as another.
        ciphertext = self._cipher(db).encrypt(nonce, value, label.encode())
        db.put("sealed", {"label": label}, value=nonce + ciphertext)

    def get(self, db: Queries, label: str) -> bytes:
        sealed = db.value(bytes, "SELECT value FROM sealed WHERE label = ?", label) or b""
        nonce, ciphertext = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return self._cipher(db).decrypt(nonce, ciphertext, label.encode())
        except (InvalidTag, ValueError):
            raise Unavailable(
                f"The store's entry for {label} is missing or was altered.", "Restore a backup."
            ) from None

    def has(self, db: Queries, label: str) -> bool:
        return db.one("SELECT 1 FROM sealed WHERE label = ?", label) is not None

    def delete(self, db: Queries, label: str) -> None:
        db.run("DELETE FROM sealed WHERE label = ?", label)

    def switch(self, db: Queries, key: bytes) -> None:
        """Encrypt everything again, under `key`."""
        values = {label: self.get(db, label) for (label,) in db.all("SELECT label FROM sealed")}
        self._ciphers[key_id(key)] = AESGCM(key)
        put_setting(db, "master-key", key_id(key))
        for label, value in values.items():
            self.put(db, label, value)

    def _cipher(self, db: Queries) -> AESGCM:
        wanted = setting(db, "master-key")
        if wanted not in self._ciphers:  # at the start, or after another process has rotated it
            self._ciphers = {key_id(key): AESGCM(key) for key in self.supplied() + self.own()}
        if wanted not in self._ciphers:
            raise Unavailable(
                f"The store is encrypted under master key {wanted}, which was not given.",
                f"Give that key in {KEY_VARIABLE}, or name its file in {FILE_VARIABLE}.",
            )
        return self._ciphers[wanted]


def save_keys(path: Path, keys: list[bytes]) -> None:
    """Write a key file durably, readable by its owner alone."""
    write_whole(path, "".join(f"{key.hex()}\n" for key in keys).encode(), 0o600)
    sync_folder(path.parent)


def _read(path: Path) -> list[bytes]:
    return _parse(read_text(path, MAX_KEY_FILE_BYTES, "the master key"), str(path))


def _parse(text: str, source: str) -> list[bytes]:
    try:
        keys = [
            bytes.fromhex(word) if re.fullmatch("[0-9a-fA-F]{64}", word) else unb64(word)
            for word in text.replace(",", " ").split()
        ]
    except ValueError:
        keys = []
    if not keys or any(len(key) != KEY_BYTES for key in keys):
        raise BadInput(
            f"{source} does not hold a master key.",
            "A key is 32 random bytes in hex or base64, as from `openssl rand -hex 32`.",
        )
    return keys


def digest(value: str | bytes) -> str:
    """SHA-256 in hex. It is stored in place of a bearer token, and names keys and records."""
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return hashlib.sha256(data).hexdigest()


def private_key(scalar: bytes) -> ec.EllipticCurvePrivateKey:
    """The P-256 key that `private_bytes` stored."""
    return ec.derive_private_key(int.from_bytes(scalar), CURVE)


def private_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    """A P-256 key in the form in which the store keeps it."""
    return key.private_numbers().private_value.to_bytes(32)
