"""One TPM quote for many challenges: it signs the root of a hash tree. No I/O.

A chip can take 600 ms for a quote. Each challenge gets the hashes that lead from it to the root,
so the quote binds it as firmly as it would alone: nobody can know the root before the challenge,
or lead another challenge to it, without breaking SHA-256.

A verifier computes the leaf itself, as a SHA-384 hash, so no inner node can pass for a leaf. Nor
does it matter where in the tree a leaf stands, so the two halves of a node are simply sorted.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import reduce

HASH_BYTES = 32
MAX_PATH_LENGTH = 32

_CONTEXT = b"enclave-runner TPM batch 1\0"


def root_of(leaf: bytes, path: Iterable[bytes]) -> bytes:
    """What the TPM must have signed for `leaf`. With an empty path, that is the leaf itself."""
    return reduce(_parent, path, leaf)


def build_tree(leaves: Sequence[bytes]) -> tuple[bytes, list[list[bytes]]]:
    """The root over one or more leaves, and the path of each."""
    if len(leaves) == 1:
        return leaves[0], [[]]
    # An agent can choose its leaf and read its path. Salted, no leaf can carry it a message.
    return _subtree([(leaf, os.urandom(HASH_BYTES)) for leaf in leaves])


def _subtree(salted: Sequence[tuple[bytes, bytes]]) -> tuple[bytes, list[list[bytes]]]:
    if len(salted) == 1:
        [(leaf, salt)] = salted
        return _parent(leaf, salt), [[salt]]
    half = len(salted) // 2
    (left, left_paths), (right, right_paths) = _subtree(salted[:half]), _subtree(salted[half:])
    paths = [[*path, right] for path in left_paths] + [[*path, left] for path in right_paths]
    return _parent(left, right), paths


def _parent(one: bytes, other: bytes) -> bytes:
    return hashlib.sha256(_CONTEXT + min(one, other) + max(one, other)).digest()
