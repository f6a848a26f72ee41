"""What a project may tell uv, and what uv is told of this machine.

uv runs outside the jail and reads the project's files, which its owner may never have read.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attest.base.documents import load_toml
from attest.errors import BadInput
from enclave.base.home import cache_folder, make_private

MORE_VARIABLES = "ENCLAVE_BUILD_ENV"
MAX_FILE_BYTES = 4 * 2**20

# A requirement can put any of uv's variables into an address, as ${NAME}. uv and git need these.
_VARIABLES = re.compile(
    r"HOME|USER|LOGNAME|PATH|LD_LIBRARY_PATH|TMPDIR|LANG|LC_\w+|XDG_\w+|DBUS_SESSION_BUS_ADDRESS"
    r"|NETRC|SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT)|(?i:(https?|all|no)_proxy)|UV_(?!PUBLISH_)\w+"
    r"|SSH_(AUTH_SOCK|ASKPASS)|GIT_(SSH|SSL|CONFIG|ASKPASS|TERMINAL_PROMPT|EXEC_PATH|LFS)\w*"
)
# The first sets variables such as LD_PRELOAD outside the jail. A proxy sees indexes' passwords.
_REFUSED = ("extra-build-variables", "http-proxy", "https-proxy")
# Of the [pip] table, those that choose packages, or that our own options override. Others make uv
# write to any path, or install for another machine into a layer that other projects share.
_ALLOWED_FOR_PIP = re.compile(
    r"(extra-)?index(-url|-strategy)?|no-index|find-links|keyring-provider|(no|only)-binary"
    r"|resolution|prerelease|fork-strategy|exclude-newer(-package)?|dependency-metadata"
    r"|(no-)?(annotate|header|strip-extras|strip-markers)|annotation-style|custom-compile-command"
    r"|emit-[a-z-]+|(generate|require|verify)-hashes|universal|strict|compile-bytecode|link-mode"
    r"|python|system|break-system-packages|no-build|no-build-isolation(-package)?|torch-backend"
)


def environment_for_uv(given: Mapping[str, str], folder: Path | None) -> dict[str, str]:
    """uv's variables. `folder` is where it looks for settings, which are checked, if it does."""
    more = given.get(MORE_VARIABLES, "").replace(",", " ").split()
    chosen = {name: given[name] for name in given if _VARIABLES.fullmatch(name) or name in more}
    # uv and its children work in a package's folder, where a relative path would lead.
    for name in chosen.keys() & {"PATH", "LD_LIBRARY_PATH"}:
        chosen[name] = os.pathsep.join(filter(os.path.isabs, chosen[name].split(os.pathsep)))
    for name in filter(chosen.get, ("UV_CONFIG_FILE", "UV_CACHE_DIR")):
        chosen[name] = os.path.abspath(chosen[name])
    for path, settings in _settings(folder) if folder and not given.get("UV_CONFIG_FILE") else ():
        _check(path, settings)
        # uv trusts what is in its cache, and git obeys the settings of the repositories there.
        if "cache-dir" in settings and not chosen.get("UV_CACHE_DIR"):
            chosen["UV_CACHE_DIR"] = str(own_cache())
    return chosen


def own_cache() -> Path:
    """A cache for uv that no setting has chosen."""
    return make_private(cache_folder()) / "uv"


def _settings(start: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder in (start.resolve(), *start.resolve().parents):
        for path in filter(os.path.isfile, (folder / "uv.toml", folder / "pyproject.toml")):
            table = load_toml(path, MAX_FILE_BYTES, "uv's settings")
            yield path, table if path.name == "uv.toml" else _table(_table(table, "tool"), "uv")


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := parent.get(key), dict) else {}


def _check(path: Path, settings: dict[str, Any]) -> None:
    refused = [key for key in _REFUSED if key in settings]
    refused += [f"pip.{k}" for k in _table(settings, "pip") if not _ALLOWED_FOR_PIP.fullmatch(k)]
    if isinstance(settings.get("pip"), list):  # uv may read a table's fields from an array
        refused.append("pip")
    if refused:
        raise BadInput(
            f"{path} sets uv's `{refused[0]}`, which a build does not take from a project.",
            "Remove it, or set UV_CONFIG_FILE to a file of your own, which uv then reads instead.",
        )
