"""What the C library and Python's standard library read from an ordinary Debian machine.

Nothing here describes the build machine's users, name or settings, because the host reads bundles.
"""

import difflib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from attest.base.documents import shown
from attest.errors import BadInput
from enclave.builder.libraries import Libraries
from enclave.bundle.layers import Layer
from enclave.contract import layout

ZONES = "/usr/share/zoneinfo"
LOCALE = "/usr/lib/locale/C.utf8"
CONVERTERS = "/usr/lib/x86_64-linux-gnu/gconv"
TERMINALS = "/usr/share/terminfo"

# `shell=True` and `os.system` need the first, scripts the second, and `platform` the third.
PROGRAMS = ("/bin/sh", "/usr/bin/env", "/bin/uname")

# Each is taken from the first of its sources that exists, or else Debian's package is named.
_FILES = {
    "/etc/services": ("netbase", "/etc/services"),
    "/etc/protocols": ("netbase", "/etc/protocols"),
    "/etc/mime.types": ("media-types", "/etc/mime.types"),
    "/etc/os-release": ("base-files", "/usr/lib/os-release", "/etc/os-release"),
    "/etc/localtime": ("tzdata", f"{ZONES}/Etc/UTC"),
}
# `localtime` is the build machine's own zone. The other two repeat the database.
_NOT_ZONES = ("localtime", "posix", "right")
_CHARACTER_SETS = "ANSI_X3.110 CP1252 ISO8859-1 ISO8859-15 UNICODE UTF-16 UTF-32 UTF-7"
_TERMINALS = "dumb linux screen-256color tmux-256color vt100 xterm xterm-256color"

# Debian's fixed ids, from base-passwd.
_USERS = {
    "daemon": (1, "/usr/sbin"),
    "bin": (2, "/bin"),
    "sys": (3, "/dev"),
    "mail": (8, "/var/mail"),
    "www-data": (33, "/var/www"),
    "nobody": (65534, "/nonexistent"),
}
_GROUPS = {"root": 0, "daemon": 1, "bin": 2, "sys": 3, "adm": 4, "tty": 5, "mail": 8}
_GROUPS |= {"www-data": 33, "staff": 50, "users": 100, "nogroup": 65534, "agent": layout.USER_ID}
_WRITTEN = {
    "/etc/passwd": [
        "root:x:0:0:root:/root:/bin/sh",
        *(f"{who}:x:{n}:{n}:{who}:{home}:/usr/sbin/nologin" for who, (n, home) in _USERS.items()),
        f"agent:x:{layout.USER_ID}:{layout.USER_ID}::/tmp:/bin/sh",
    ],
    "/etc/group": [f"{name}:x:{number}:" for name, number in _GROUPS.items()],
    "/etc/nsswitch.conf": [
        "hosts: files dns",
        *(f"{database}: files" for database in ("passwd", "group", "services", "protocols")),
    ],
    "/etc/hostname": [layout.HOST_NAME],
    "/etc/shells": ["/bin/sh", "/usr/bin/sh"],
    "/etc/timezone": ["Etc/UTC"],
}
_POSIX_ZONE = re.compile(r"(?:[A-Za-z]{3,}|<[^>]+>)[+-]?[0-9].*|(?:UTC|GMT)?")


def add_system(layer: Layer, libraries: Libraries) -> None:
    """Add the shell and `env`, time zones, the locale, users, and the tables in /etc."""
    for source in PROGRAMS:
        for folder in ("/bin", "/usr/bin"):
            libraries.add_native(f"{folder}/{os.path.basename(source)}", Path(source))
    for path, lines in _WRITTEN.items():
        layer.add(path, "".join(f"{line}\n" for line in lines).encode())
    for path, (package, *sources) in _FILES.items():
        if not _copy(layer, path, *sources):
            _lacks(layer, sources[0], package)
    for name in _files_below(layer, ZONES):
        _copy(layer, f"{ZONES}/{name}", f"{ZONES}/{name}")
    locale = _first(layer, LOCALE, "/usr/lib/locale/C.UTF-8")  # as Debian 11 spells it
    if not locale:
        _lacks(layer, LOCALE, "libc-bin")
    for name in _files_below(layer, locale or LOCALE):
        _copy(layer, f"{LOCALE}/{name}", f"{locale}/{name}")
    for name in ("gconv-modules", *(f"{each}.so" for each in _CHARACTER_SETS.split())):
        _copy(layer, f"{CONVERTERS}/{name}", f"{CONVERTERS}/{name}")
    for name in (f"{each[0]}/{each}" for each in _TERMINALS.split()):
        _copy(layer, f"{TERMINALS}/{name}", f"/lib/terminfo/{name}", f"{TERMINALS}/{name}")


def check_time_zone(env: Mapping[str, str], interpreter: Layer) -> None:
    """Refuse a `TZ` that the bundle cannot serve: glibc would silently use UTC in its place."""
    zone = env.get("TZ", "").removeprefix(":").removeprefix(f"{ZONES}/")
    if zone.startswith("/") or _POSIX_ZONE.fullmatch(zone):
        return
    known = [entry.path.removeprefix(f"{ZONES}/") for entry in interpreter.within(ZONES)]
    if zone in known:
        return
    remedy = 'Give a name from the time zone database, like "Europe/Berlin".'
    if close := difflib.get_close_matches(zone.title(), known, 1):
        remedy = f"Did you mean {shown(close[0])}?"
    raise BadInput(
        f"TZ in the manifest's `env` is {shown(zone)}, and this machine has no such time zone.",
        remedy if known else "Install the database: sudo apt-get install tzdata",
    )


def launcher(command: Sequence[str], first: str = "") -> bytes:
    """A script that stands in for a link."""
    return os.fsencode(f'#!/bin/sh\n{first}exec {shlex.join(command)} "$@"\n')


def _first(layer: Layer, *sources: str) -> str | None:
    for source in sources:
        layer.depend_on(Path(source))
        if os.path.exists(source):
            return source
    return None


def _copy(layer: Layer, path: str, *sources: str) -> bool:
    if source := _first(layer, *sources):
        layer.add(path, Path(source).read_bytes())
    return source is not None


def _files_below(layer: Layer, top: str) -> Iterator[str]:
    layer.depend_on(Path(top))
    for name in sorted(os.listdir(top)) if os.path.isdir(top) else ():
        if name in _NOT_ZONES:
            continue
        if os.path.isdir(f"{top}/{name}"):
            yield from (f"{name}/{inner}" for inner in _files_below(layer, f"{top}/{name}"))
        else:
            yield name


def _lacks(layer: Layer, source: str, package: str) -> None:
    layer.summary.warnings.append(
        f"This machine has no {source}, so the agent will lack it too. "
        f"To supply it, install {package} and build again."
    )
