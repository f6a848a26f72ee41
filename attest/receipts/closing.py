"""Checks an enclave's closing statement: for the broker that takes it, and for an auditor."""

import hashlib
from collections.abc import Mapping

import msgspec

from attest.errors import Refused
from attest.receipts.model import Asserted, Closing
from attest.wire import statements
from attest.wire.closing import CLOSING
from attest.wire.keys import from_jwk


def read_closing(
    statement: str,
    manifest: str,
    *,
    key: Mapping[str, str],
    broker: str,
    lease: str,
    job: str | None,
) -> Asserted:
    """`key` is the one that the run's first quote binds. Raises Refused."""
    try:
        claims = msgspec.convert(statements.verify(CLOSING, statement, from_jwk(key)), Closing)
        msgspec.json.encode(claims)  # JSON can spell text that no receipt could hold
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Refused(
            "bad-closing", f"The enclave's closing statement is not valid: {error!s:.200}."
        ) from None
    if (claims.broker, claims.lease, claims.job) != (broker, lease, job):
        raise Refused("bad-closing", "The closing statement is for another broker, lease or job.")
    if hashlib.sha256(manifest.encode()).hexdigest() != claims.manifest_sha256:
        raise Refused("manifest-mismatch", "The manifest is not the one that the enclave signed.")
    return Asserted(**msgspec.structs.asdict(claims), statement=statement, manifest=manifest)
