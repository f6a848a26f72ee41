"""Host names in the one spelling that rules, look-ups and TLS server names are compared in."""

import ipaddress
import re
from functools import lru_cache

from attest.errors import BadInput

MAX_NAME = 253
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
# The C library reads a name that ends in a number as an address: 0x7f.1 is 127.0.0.1.
_NAME = rf"(?:{_LABEL}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)\Z){_LABEL}"

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@lru_cache(maxsize=1024)
def as_address(host: str) -> Address | None:
    """The address that `host` spells, with an IPv4-mapped one as plain IPv4."""
    if not (":" in host or host[-1:].isdigit()) or "%" in host:
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def as_name(raw: bytes) -> str | None:
    """A name from the wire in its canonical spelling, or None if it is no host name."""
    name = raw.lower().removesuffix(b".").decode("latin-1")
    return name if len(name) <= MAX_NAME and re.fullmatch(_NAME, name) else None


def canonical_host(typed: str) -> str:
    """A name or an address as a person types it: any case, a trailing dot, IDN, brackets."""
    host = typed.strip()
    address = as_address(host[1:-1] if host[:1] + host[-1:] == "[]" else host)
    if address is not None:
        return str(address)
    name = as_name(host.encode() if host.isascii() else _punycode(host))
    if name is None:
        raise BadInput(
            f"{typed[:MAX_NAME]!r} is neither a host name nor an IP address.",
            'Write it like "api.example.com", "192.0.2.7" or "2001:db8::7".',
        )
    return name


def _punycode(host: str) -> bytes:
    import idna

    try:
        return idna.encode(host, uts46=True)
    except UnicodeError:
        return b""


def patterns_for(host: str) -> list[str]:
    """What a rule can say to cover `host`, the most specific first."""
    if as_address(host):
        return [host]
    patterns = [host]
    while host := host.partition(".")[2]:
        patterns.append(f"*.{host}")
    return patterns


def authority(host: str, port: int) -> str:
    """HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
