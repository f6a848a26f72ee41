"""Challenges that cost no memory until they are answered, and can be answered once.

A session is its expiry, 16 random bytes and a MAC of both; its nonce is another MAC of the same.
Each `now` is in lease time.
"""

import hmac
import os

import msgspec

from attest.broker.store.nonces import is_used, mark_used, swept_until
from attest.broker.store.schema import Queries
from attest.errors import Refused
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

    @classmethod
    def issue(cls, key: bytes, now: float) -> "Challenge":
        expiry = int((now + LIFETIME) * 1000).to_bytes(_EXPIRY_BYTES)
        return cls._derive(key, expiry + os.urandom(_BODY_BYTES - _EXPIRY_BYTES))

    @classmethod
    def resume(cls, key: bytes, session: str) -> "Challenge":
        try:
            challenge = cls._derive(key, bytes.fromhex(session)[:_BODY_BYTES])
            if hmac.compare_digest(challenge.session, session):
                return challenge
        except ValueError:
            pass
        raise Refused("unknown-session", "This broker issued no such session cookie.", _AGAIN)

    @classmethod
    def _derive(cls, key: bytes, body: bytes) -> "Challenge":
        tag = hmac.digest(key, b"session\0" + body, "sha256")[:_TAG_BYTES]
        nonce = hmac.digest(key, b"nonce\0" + body, "sha256")
        return cls((body + tag).hex(), b64(nonce), int.from_bytes(body[:_EXPIRY_BYTES]) / 1000)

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
