"""Where the owner's brokers and relays listen."""

from urllib.parse import urlsplit

from attest.errors import BadInput

Address = tuple[str, int]


def parse_broker_url(url: str, what: str = "broker") -> Address:
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        extras = parts.path.strip("/") or parts.query or parts.fragment or parts.username
        if parts.scheme == "https" and parts.hostname and parts.port != 0 and not extras:
            return parts.hostname, parts.port or 443
    except ValueError:
        pass
    raise BadInput(
        f"--{what} is not a {what}'s address.", "Write it as https://HOST:PORT, with nothing else."
    )
