"""Challenges that cost no memory until they are answered, and can be answered once.

A session is its expiry, 16 random bytes, its TEE and a MAC of these; its nonce is another MAC.
Each `now` is in lease time.
"""

import hmac
import os
from contextlib import suppress

import msgspec

from attest.broker.store.leases import is_used, mark_used, swept_until
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.evidence.verifier import DEFAULT_TEE, tee_suffix
from attest.wire.encoding import b64

LIFETIME = 120.0
_EXPIRY_BYTES = 6
_BODY_BYTES = _EXPIRY_BYTES + 16
_TAG_BYTES = 16
_AGAIN = "Ask for a new challenge."


class Challenge(msgspec.Struct, frozen=True):
    """A nonce, and the session cookie from which any replica can derive it again."""

    session: str  # the cookie
    nonce: str
    expires: float
    tee: str  # the kind of evidence that must answer it

    @classmethod
    def issue(cls, key: bytes, now: float, tee: str = DEFAULT_TEE) -> "Challenge":
        expiry = int((now + LIFETIME) * 1000).to_bytes(_EXPIRY_BYTES)
        return cls._derive(key, expiry + os.urandom(_BODY_BYTES - _EXPIRY_BYTES), tee)

    @classmethod
    def resume(cls, key: bytes, session: str) -> "Challenge":
        digits, _, tee = session.partition("@")
        with suppress(ValueError, TypeError):  # it is not hex, or not ASCII
            challenge = cls._derive(key, bytes.fromhex(digits)[:_BODY_BYTES], tee or DEFAULT_TEE)
            if hmac.compare_digest(challenge.session, session):
                return challenge
        raise Refused("unknown-session", "This broker issued no such session cookie.", _AGAIN)

    @classmethod
    def _derive(cls, key: bytes, body: bytes, tee: str) -> "Challenge":
        suffix, expires = tee_suffix(tee), int.from_bytes(body[:_EXPIRY_BYTES]) / 1000
        tag = hmac.digest(key, b"session\0" + body + suffix.encode(), "sha256")[:_TAG_BYTES]
        nonce = hmac.digest(key, b"nonce\0" + body + suffix.encode(), "sha256")
        return cls((body + tag).hex() + suffix, b64(nonce), expires, tee)

    def require_unused(self, db: Queries, now: float) -> None:
        # The time of the last sweep counts too, so that setting the clock back revives no nonce.
        if self.expires <= max(now, swept_until(db)):
            raise Refused(
                "nonce-expired", f"The nonce expired {LIFETIME:.0f} s after it was issued.", _AGAIN
            )
        if is_used(db, self.nonce):
            raise Refused("nonce-reused", "The nonce has been used before.", _AGAIN)

    def burn(self, db: Queries, now: float) -> None:
        self.require_unused(db, now)
        mark_used(db, self.nonce, self.expires)
