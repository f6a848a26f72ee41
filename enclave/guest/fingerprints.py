"""Lets the runner of a simulated run recognise a secret in a name that the agent was refused.

Only the runner sees some of those names, and they come case-folded, cut short or split into labels.
So it gets a salted hash of every few consecutive letters and digits of each secret. That keeps the
value out of its memory and messages, but whoever holds the hashes can work the value out. They are
therefore given only if the measured configuration pins a simulated broker, whose host can read
everything anyway.
"""

import hashlib
import os
import re

from enclave.contract.config import Config
from enclave.contract.messages import Fingerprints
from enclave.guest.failures import Outage
from enclave.guest.link import RunnerLink

PIECE = 8  # letters and digits
SHORTEST = 4  # a secret with fewer would be found in almost any name
DIGEST_BYTES = 6
_DIGESTS_PER_MESSAGE = 4096

# An escape, with a backslash or as in a URL, stands for something that is no letter or digit.
_LETTER = re.compile(r"\\+(?:x[0-9a-f]{2}|[nrt])|%[0-9a-f]{2}|([a-z0-9])", re.I | re.A)
_salt: list[bytes] = []


def tell(runner: RunnerLink, config: Config, name: str, value: bytes) -> None:
    """Call this before each value of the secret `name` is delivered, a relay's token included."""
    if not config["broker"]["simulated"]:
        return
    # Made now, so that an agent which was forked at boot lacks it, and cannot add fingerprints.
    _salt[:] = _salt or [os.urandom(16)]
    text = value.strip().decode("latin-1")
    kept = "".join(letter for _, letter in letters(text))
    length = min(PIECE, len(kept))
    starts = range(len(kept) - length + 1) if length >= SHORTEST else ()
    digests = sorted({fingerprint(_salt[0], kept[start : start + length]) for start in starts})
    for first in range(0, len(digests) or 1, _DIGESTS_PER_MESSAGE):
        message = Fingerprints(
            secret=name,
            salt=_salt[0],
            length=max(length, SHORTEST),
            digests=b"".join(digests[first : first + _DIGESTS_PER_MESSAGE]),
            unusual=not is_plain(text) and (length < SHORTEST or _is_non_ascii_text(value)),
        )
        try:
            runner.ask(message)
        except Outage:  # a runner that cannot use them withholds the names
            return


def letters(text: str) -> list[tuple[int, str]]:
    """Each ASCII letter or digit, in lower case, with its place. These survive any respelling."""
    return [(found.start(), found[1].lower()) for found in _LETTER.finditer(text) if found[1]]


def fingerprint(salt: bytes, piece: str) -> bytes:
    """What stands for some consecutive `letters`."""
    return hashlib.blake2b(piece.encode(), digest_size=DIGEST_BYTES, salt=salt).digest()


def is_plain(text: str) -> bool:
    """Whether it holds only letters, digits and what usually separates them, and no punycode."""
    return bool(re.fullmatch(r"[A-Za-z0-9./_-]*", text)) and "xn--" not in text.lower()


def _is_non_ascii_text(value: bytes) -> bool:
    return not value.isascii() and "\ufffd" not in value.decode(errors="replace")
