"""The indexes to search: the project's, and those that `pip install` would use here."""

import configparser
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from attest.errors import BadInput
from enclave.builder.packages.project import Project, index_option

_DEFAULT_INDEX = re.compile(r"-i|--index-url")


def added_indexes(project: Project) -> list[str]:
    """The project's, and then pip's. As lines of requirements, they yield to uv's own settings."""
    files = {path: _read(path) for path in _files(os.environ)}
    extra, source = _setting("extra-index-url", files)
    lines = list(project.indexes)
    urls = [url for url in extra.split() if url not in unsearched_folders()]
    lines += [index_option("--extra-index-url", url, source) for url in urls]
    default, source = _setting("index-url", files)
    if default and not any(map(_DEFAULT_INDEX.match, (*project.locations, *lines))):
        lines.append(index_option("--index-url", default, source))
    return lines


def unsearched_folders() -> list[str]:
    """The extra indexes in pip.conf that are local folders. `pip_folders` says why."""
    extra, source = _setting("extra-index-url", {path: _read(path) for path in _files(os.environ)})
    is_variable = source.startswith("PIP_")
    return [url for url in extra.split() if url.startswith(("file:", "/")) and not is_variable]


def _setting(key: str, files: dict[Path, configparser.RawConfigParser]) -> tuple[str, str]:
    """Its value and source. A variable wins, then [install], then [global]; later files first."""
    variable = f"PIP_{key.upper().replace('-', '_')}"
    if value := os.environ.get(variable, "").strip():
        return value, variable
    for section in ("install", "global"):
        for path, parser in reversed(files.items()):
            if value := parser.get(section, key, fallback=""):
                return value.strip(), f"{key} in {path}"
    return "", ""


def _files(environment: Mapping[str, str]) -> list[Path]:
    chosen = environment.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    home = Path(os.path.expanduser("~"))
    system = (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    folders = [*(Path(each, "pip") for each in system), Path("/etc")]
    if not os.path.exists(chosen):
        user = environment.get("XDG_CONFIG_HOME") or home / ".config"
        folders += [home / ".pip", Path(user, "pip")]
    folders.append(Path(sys.prefix))
    return [*(folder / "pip.conf" for folder in folders), *([Path(chosen)] if chosen else [])]


def _read(path: Path) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser()
    parser.optionxform = lambda name: name.lower().replace("_", "-")  # type: ignore[assignment,method-assign]
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # its message could quote a password
        raise BadInput(
            f"{path} is not an INI file in UTF-8, so its package index is unknown.",
            "Mend it until `pip config list` reads it, or set PIP_CONFIG_FILE=/dev/null.",
        ) from None
    return parser
