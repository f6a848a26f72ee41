"""Puts a released secret where the manifest says: a variable, or a file that lives in memory."""

import os
import re
from collections.abc import Callable

from enclave.contract.config import Secret
from enclave.guest.failures import Failure

# Each secret's name, by every value that it has had. None of these may enter or leave a clean room.
delivered: dict[bytes, str] = {}
variables: dict[bytes, bytes] = {}  # for the agent's environment
after_writing: list[Callable[[], None]] = []  # under Gramine, this shows a file to the agent


def sensitive_part(secret: Secret, value: bytes) -> bytes:
    """All of a released secret. Of a placeholder only the lease token, which SDKs take out."""
    token = re.search(b"enclave-lease-[0-9a-f]{64}", value) if secret["relay"] else None
    return token[0] if token else value


def deliver(secret: Secret, value: bytes) -> None:
    """Write the secret's file, or keep its variable until the agent starts."""
    delivered[sensitive_part(secret, value)] = secret["name"]
    if secret["file"]:
        _write_file(secret["name"], secret["file"], value)
    elif b"\0" in value:
        raise Failure(
            "unusable-secret",
            f"The secret {secret['name']!r} holds a NUL byte, which no variable can.",
            "Deliver it with `file` in place of `env`.",
        )
    else:
        variables[str(secret["env"]).encode()] = value


def _write_file(name: str, path: str, value: bytes) -> None:
    # A reader sees the old version or the new one, never half of either.
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(value)
        os.replace(partial, path)
        for show in after_writing:
            show()
    except OSError as error:
        raise Failure(
            "unusable-secret", f"Cannot write the secret {name!r} to {path}: {error.strerror}."
        ) from None
