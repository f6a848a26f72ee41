"""What TPM structures are made of (TPM 2.0 Library, Part 2), and a bounded reader for them."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Literal

from cryptography.hazmat.primitives import hashes

from attest.errors import Refused

MAX_STRUCTURE_BYTES = 4096  # no TPM's response is longer
PCR_COUNT = 24

Pcrs = Mapping[str, Mapping[int, bytes]]  # bank, such as "sha256", then index


class Algorithm(IntEnum):
    """Values of TPM_ALG_ID."""

    RSA = 0x01
    AES = 0x06
    NULL = 0x10
    RSASSA = 0x14
    RSAES = 0x15
    RSAPSS = 0x16
    ECDSA = 0x18
    ECDAA = 0x1A
    ECC = 0x23
    CFB = 0x43


BANKS = {0x04: "sha1", 0x0B: "sha256", 0x0C: "sha384", 0x0D: "sha512", 0x12: "sm3_256"}
HASHES: dict[str, hashes.HashAlgorithm] = {
    "sha1": hashes.SHA1(),  # noqa: S303 - old machines use it; believing it takes `allow_sha1`
    "sha256": hashes.SHA256(),
    "sha384": hashes.SHA384(),
    "sha512": hashes.SHA512(),
    "sm3_256": hashes.SM3(),
}


def digest(hash_name: str, data: bytes) -> bytes:
    """Hash with one of `HASHES`."""
    return hashes.Hash.hash(HASHES[hash_name], data)


def sized(data: bytes) -> bytes:
    """A TPM2B: the bytes after their length."""
    return len(data).to_bytes(2) + data


def weak_hash(what: str) -> Refused:
    """The refusal of something that rests on SHA-1."""
    return Refused(
        "weak-hash",
        f"{what} rests on SHA-1, in which collisions can be made.",
        "Use SHA-256 or, to check old evidence, pass --allow-sha1 to `enclave verify`.",
    )


class Reader:
    """Reads fields in order. Whatever does not fit is refused under `code`, naming `what`."""

    def __init__(
        self,
        data: bytes,
        code: str,
        what: str,
        *,
        limit: int = MAX_STRUCTURE_BYTES,
        order: Literal["big", "little"] = "big",
    ) -> None:
        self._data = data
        self._code = code
        self._what = what
        self._order = order
        self.position = 0
        if len(data) > limit:
            raise self.malformed(f"it is larger than the limit of {limit:,} bytes")

    def malformed(self, why: str) -> Refused:
        return Refused(
            self._code,
            f"Cannot read {self._what}: {why}.",
            "Check that it is the right data, whole and unchanged.",
        )

    @property
    def remaining(self) -> int:
        return len(self._data) - self.position

    def take(self, count: int) -> bytes:
        if count > self.remaining:
            raise self.malformed(f"it is cut short in the field at byte {self.position}")
        self.position += count
        return self._data[self.position - count : self.position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), self._order)

    def sized(self, width: int = 2) -> bytes:
        return self.take(self.number(width))

    def hash_name(self) -> str:
        identifier = self.number(2)
        if identifier not in BANKS:
            raise self.malformed(f"hash algorithm {identifier:#06x} is not supported")
        return BANKS[identifier]

    def selection(self) -> list[tuple[str, int]]:
        """A TPML_PCR_SELECTION, as banks and indices in the order in which a TPM takes them."""
        chosen: list[tuple[str, int]] = []
        for _ in range(self.number(4)):
            bank, bitmap = self.hash_name(), int.from_bytes(self.sized(1), "little")
            chosen += [(bank, index) for index in range(bitmap.bit_length()) if bitmap >> index & 1]
        return chosen

    def finish(self) -> None:
        if self.remaining:
            raise self.malformed(f"{self.remaining} bytes follow its end")


def without_size_prefix(data: bytes) -> bytes:
    """Tools save a structure either bare or as a TPM2B. No bare one starts with its own length."""
    return data[2:] if int.from_bytes(data[:2]) == len(data) - 2 else data
