"""One thing that happened in a run."""

from typing import Literal

import msgspec

from attest.base.text import printable

MAX_TEXT = 512  # characters of any one field, before they are escaped
WITHHELD = "[withheld]"  # stands for a name that may hold a secret

# The agent shares a jail with the guest, so it can forge or suppress the guest's reports.
Observer = Literal["gateway", "runner", "guest"]

Kind = Literal[
    # Denials.
    "lookup",
    "connect",
    "address",
    "tls",
    "udp",
    "read",
    "write",
    "socket",
    "limit",
    # The rest.
    "connected",
    "unreachable",
    "withdrawn",
    "drift",
    "flood",
]
_NOT_DENIALS = ("connected", "unreachable", "withdrawn", "drift", "flood")


class Event(msgspec.Struct, frozen=True):
    """All of its text is printable, but the agent may have chosen some."""

    kind: Kind
    observer: Observer
    reason: str
    host: str = ""
    port: int | None = None
    path: str = ""
    name: str = ""  # of a limit, as in the manifest, or of a kind of drift
    allow: str = ""  # the manifest's lines that would allow it, if any would

    @property
    def is_denial(self) -> bool:
        return self.kind not in _NOT_DENIALS

    def __str__(self) -> str:
        peer = f"{self.host} port {self.port}" if self.port else self.host
        subject = {
            "lookup": f"look-up of {peer}",
            "udp": f"UDP to {peer}",
            "read": f"reading {self.path}",
            "write": f"writing {self.path}",
            "socket": f"unix socket {self.path}",
        }.get(self.kind, peer)
        return f"{subject}: {self.reason}" if subject else self.reason


def one_line(raw: str) -> str:
    """One line of bounded length, with nothing in it that a terminal or a log would act on."""
    return printable(raw[:MAX_TEXT]).replace("\n", "\\n") + ("..." if len(raw) > MAX_TEXT else "")


def cause_of(error: Exception) -> str:
    """Why a caller's file object failed, in a few words."""
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
