"""The host's side of enrolment."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from attest.base.net.proxy import Proxy
from attest.client import connection
from attest.errors import BadInput
from attest.evidence.messages import (
    ACTIVATE_PATH,
    ENROL_PATH,
    Activation,
    Application,
    CredentialChallenge,
    Enrolled,
    Word,
)
from attest.identity import BrokerIdentity
from attest.policy.model import NAME_PATTERN

__all__ = ["Enrolled", "JoinToken", "enrol"]


class JoinToken(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that a host needs from the owner. Whoever holds it can enrol a TPM."""

    format: int = connection.FORMAT
    identity: BrokerIdentity
    token: Word
    host: str | None = None  # the one name that it admits
    simulation: dict[str, str] | None = None  # a simulated platform, and a maker of software TPMs

    def __repr__(self) -> str:
        return f"JoinToken(host={self.host!r})"

    def to_json(self) -> bytes:
        return connection.issued_json(self)

    @classmethod
    def load(cls, path: Path) -> "JoinToken":
        return connection.load_issued(path, cls, "join token", "enclave broker join-token")


async def enrol(
    url: str,
    token: JoinToken,
    *,
    ek_public: bytes,
    ek_certificate: bytes | None,
    ek_chain: Sequence[bytes],
    ak_public: bytes,
    ppid: str | None,
    name: str,
    activate: Callable[[bytes, bytes], bytes],
    proxy: Proxy | None = None,
) -> Enrolled:
    """Enrol as `name`, unless the token fixes one. `activate` is TPM2_ActivateCredential."""
    name = token.host or name
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadInput(
            f"{name!r:.80} cannot name a host.", "Use letters, digits, `.`, `_` and `-`."
        )
    application = Application(
        token=token.token,
        name=name,
        ek_public=ek_public,
        ek_certificate=ek_certificate,
        ek_chain=list(ek_chain),
        ak_public=ak_public,
        ppid=ppid,
    )
    call = partial(connection.call, url, token.identity, proxy=proxy)
    challenge = await call(ENROL_PATH, application, CredentialChallenge)
    secret = await asyncio.to_thread(
        activate, challenge.credential_blob, challenge.encrypted_secret
    )
    proof = Activation(application, challenge.session, secret)
    enrolled: Enrolled = await call(ACTIVATE_PATH, proof, Enrolled)
    return enrolled
