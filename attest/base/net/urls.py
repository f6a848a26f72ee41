"""The one parser for addresses of servers, as people type them."""

from urllib.parse import urlsplit

import msgspec

from attest.base.net.hosts import as_address, canonical_host
from attest.errors import BadInput

MAX_URL = 2048
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Url(msgspec.Struct, frozen=True):
    """A server's address. `origin` is its scheme, host and port in the spelling that was typed."""

    scheme: str
    host: str  # in its canonical spelling
    port: int
    origin: str
    path: str
    userinfo: str  # USER:PASSWORD, percent-encoded

    def __repr__(self) -> str:
        return f"Url({self.origin!r})"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is a loopback address. A name could resolve to anything."""
        address = as_address(self.host)
        return address is not None and address.is_loopback


def parse_url(
    typed: str,
    what: str,
    remedy: str = "Write it as https://HOST:PORT, with nothing else.",
    *,
    schemes: tuple[str, ...] = ("https",),
    with_path: bool = False,
    with_userinfo: bool = False,
) -> Url:
    """Read `SCHEME://HOST[:PORT]`. The first of `schemes` applies where none is typed.

    `what` begins each error, as in "The proxy's URL". No error quotes the URL, which may hold a
    password.
    """
    typed = typed.strip()
    if len(typed) > MAX_URL:
        raise BadInput(f"{what} is longer than {MAX_URL:,} characters.", remedy)
    if not typed.isprintable():
        raise BadInput(f"{what} holds a control character, or is not UTF-8.", remedy)
    try:
        parts = urlsplit(typed if "://" in typed else f"{schemes[0]}://{typed}")
        host, port = canonical_host(parts.hostname or ""), parts.port
        if port == 0:
            raise ValueError("port 0")
    except (ValueError, BadInput):
        raise BadInput(f"{what} has no usable host and port.", remedy) from None
    if parts.scheme not in schemes:
        allowed = " or ".join(f"{scheme}://" for scheme in schemes)
        raise BadInput(f"{what} must begin with {allowed}.", remedy)
    userinfo, at, server = parts.netloc.rpartition("@")
    # An unescaped slash in a password would make part of the password the host.
    bad_path = (with_userinfo and "@" in parts.path) if with_path else parts.path.strip("/")
    if bad_path or (at and not with_userinfo) or parts.query or parts.fragment:
        raise BadInput(f"{what} has more than a host and a port.", remedy)
    port = port or _DEFAULT_PORTS[parts.scheme]
    return Url(parts.scheme, host, port, f"{parts.scheme}://{server}", parts.path, userinfo)
