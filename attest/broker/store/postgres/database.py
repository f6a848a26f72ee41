"""A database's URL, checked. Nothing that is said of it quotes its password."""

import ipaddress
import os
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from attest.broker.store.schema import MAX_URL_BYTES
from attest.errors import BadInput

# Past an unescaped @, / or ?, libpq takes the rest of a password for a host, which errors quote.
_SHAPE = re.compile(r"postgres(ql)?://([^@/?\s]*@)?[^@\s]*")
_DEFAULTS = {"connect_timeout": "3", "fallback_application_name": "enclave-broker"}
# A standby would still show a lease that has been revoked.
_FIXED = {"target_session_attrs": "read-write", "client_encoding": "UTF8", "gssencmode": "disable"}


class Database:
    """The options for connecting to a database. One on another machine needs verified TLS."""

    def __init__(self, url: str, source: str) -> None:
        self.source = source
        try:
            usable = len(url) <= MAX_URL_BYTES and url.isprintable() and _SHAPE.fullmatch(url)
            given = conninfo_to_dict(url) if usable else {}
        except (psycopg.Error, ValueError):
            given = {}
        if not given.get("host") or not re.fullmatch("[0-9,]*", str(given.get("port", ""))):
            raise BadInput(
                f"{source} does not hold a PostgreSQL URL.",
                "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @, /, ?, % or "
                "space in the password percent-encoded, and only libpq's parameters after it.",
            )
        self.options: dict[str, Any] = _DEFAULTS | given | _FIXED
        addresses = given.get("hostaddr") or os.environ.get("PGHOSTADDR") or given["host"]
        if all(map(_is_local, str(addresses).split(","))):
            return
        if self.options.setdefault("sslmode", "verify-full") not in ("verify-full", "verify-ca"):
            raise BadInput(
                f"{source} names a database on another machine, without verified TLS. "
                "Whoever could pose as it would set the policy.",
                "Use sslmode=verify-full, and name the database's CA with sslrootcert=FILE.",
            )

    def __repr__(self) -> str:
        return f"Database(source={self.source!r})"

    def explain(self, error: Exception) -> str:
        """For the owner: libpq's first line, which names the host and the role."""
        text = str(error)
        for name in ("password", "sslpassword"):
            if secret := self.options.get(name):
                text = text.replace(secret, "***")
        return " ".join(text.partition("\n")[0].split()).rstrip(".")


def _is_local(host: str) -> bool:
    try:
        return host.startswith("/") or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
