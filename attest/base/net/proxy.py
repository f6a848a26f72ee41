"""`--proxy`: an HTTP proxy that connections leave by, and the hosts that go round it."""

import base64
import ipaddress
import os
import re
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

import msgspec

from attest.base.net.hosts import as_address, authority, canonical_host
from attest.base.net.public import is_public
from attest.base.net.urls import parse_url
from attest.errors import BadInput

URL_VARIABLE = "ENCLAVE_PROXY"
EXCEPTIONS_VARIABLE = "ENCLAVE_NO_PROXY"
PROXY_REMEDY = f"Check --proxy or ${URL_VARIABLE}, or list the host in --no-proxy."
MAX_EXCEPTIONS = 1024
LOOK_UP_SECONDS = 2.0  # behind a proxy, this machine often cannot look up outside names at all

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Proxy(msgspec.Struct, frozen=True):
    """An HTTP proxy. Its repr leaves out the password."""

    host: str
    port: int
    userinfo: str = ""  # as in the URL: USER:PASSWORD, percent-encoded
    exceptions: tuple[str | _Network, ...] = ()

    def __repr__(self) -> str:
        return f"Proxy({self.host!r}, {self.port})"

    @classmethod
    def choose(cls, url: str | None = None, exceptions: Sequence[str] = ()) -> "Proxy | None":
        """What is given, else what the environment says. An empty `url` means no proxy."""
        url = (os.environ.get(URL_VARIABLE, "") if url is None else url).strip()
        if not url:
            return None
        lists = [exceptions] if isinstance(exceptions, str) else exceptions
        listed = ",".join(lists) if lists else os.environ.get(EXCEPTIONS_VARIABLE, "")
        address, words = _read_url(url), re.findall(r"[^\s,;]+", listed)
        if len(words) > MAX_EXCEPTIONS:
            raise BadInput(
                f"There are more than {MAX_EXCEPTIONS:,} exceptions to the proxy.",
                "A name covers those below it, and a range such as 10.0.0.0/8 many addresses.",
            )
        return cls(*address, tuple(map(_read_exception, words)))

    def as_typed(self) -> tuple[str, str]:
        """The URL and the exceptions, for `choose` in another process."""
        return self.url, ",".join(map(str, self.exceptions))

    def carries(self, host: str) -> bool:
        """Whether `host` is reached by the proxy. Loopback never is: it would be the proxy's."""
        if address := as_address(host):
            networks = (each for each in self.exceptions if not isinstance(each, str))
            local = address.is_loopback or address.is_unspecified
            return not (local or "*" in self.exceptions or any(address in net for net in networks))
        names = ("localhost", *(each for each in self.exceptions if isinstance(each, str)))
        dotted = "." + host.lower().removesuffix(".")
        return not any(name == "*" or dotted.endswith(f".{name}") for name in names)

    def connect_request(self, host: str, port: int) -> bytes:
        target = authority(host, port)
        lines = [f"{name}: {value}" for name, value in {"Host": target, **self.headers}.items()]
        return "\r\n".join([f"CONNECT {target} HTTP/1.1", *lines, "", ""]).encode()

    def refusal(self, status: int) -> str:
        """Explain a status. The proxy's own text could quote the request's credentials."""
        reason = {403: "does not allow that host or port", 407: "wants a user and password"}
        if self.userinfo:
            reason[401] = reason[407] = "does not accept the user and password"
        why = reason.get(status, "did not make the connection")
        return f"{self.name} {why} (status {status})"

    @property
    def name(self) -> str:
        return f"the proxy at {authority(self.host, self.port)}"

    @property
    def headers(self) -> dict[str, str]:
        credentials = base64.b64encode(unquote_to_bytes(self.userinfo)).decode()
        return {"Proxy-Authorization": f"Basic {credentials}"} if credentials else {}

    @property
    def address(self) -> str:
        """The URL without the password, which aiohttp would quote in its errors."""
        return f"http://{authority(self.host, self.port)}"

    @property
    def url(self) -> str:
        """With the password, so never for a message."""
        userinfo = f"{self.userinfo}@" if self.userinfo else ""
        return f"http://{userinfo}{authority(self.host, self.port)}"


def first_not_public(found: Sequence[str]) -> str | None:
    """The first address that is not public. A proxy that is given a name may pick any."""
    return next((address for address in found if not is_public(address)), None)


def _read_url(url: str) -> tuple[str, int, str]:
    remedy = (
        "Write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT. "
        "Percent-encode any / ? # or space in the password. What passes through keeps its own TLS."
    )
    parsed = parse_url(url, "The proxy's URL", remedy, schemes=("http",), with_userinfo=True)
    if parsed.userinfo and ":" not in parsed.userinfo:
        raise BadInput("The proxy's URL has a user and no password.", remedy)
    return parsed.host, parsed.port, parsed.userinfo


def _read_exception(word: str) -> str | _Network:
    try:
        if "/" in word:
            return ipaddress.ip_network(word, strict=False)
        host = word if word == "*" else canonical_host(word.removeprefix("*").removeprefix("."))
    except (ValueError, BadInput):
        raise BadInput(
            f"The proxy exception {word[:260]!r} is not a name, an address or a range.",
            "Write it like corp.example, 192.0.2.7 or 10.0.0.0/8, with no port.",
        ) from None
    return ipaddress.ip_network(host) if as_address(host) else host
