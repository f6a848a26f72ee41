"""The indexes that `pip install` would use on this machine."""

import configparser
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from attest.errors import BadInput

_KEYS = ("index-url", "extra-index-url")


class Setting(NamedTuple):
    """One of pip's settings, and the file or variable that gave it."""

    value: str = ""
    source: str = ""


def pip_settings(environment: Mapping[str, str]) -> dict[str, Setting]:
    """As in pip, a variable beats [install], that beats [global], and a later file an earlier."""
    settings = dict.fromkeys(_KEYS, Setting())
    files = {path: _read(path) for path in _files(environment)}
    for section in ("global", "install"):
        for path, parser in files.items():
            for key in _KEYS:
                if value := parser.get(section, key, fallback=""):
                    settings[key] = Setting(value.strip(), f"{key} in {path}")
    for key in _KEYS:
        variable = f"PIP_{key.upper().replace('-', '_')}"
        if value := environment.get(variable, "").strip():
            settings[key] = Setting(value, variable)
    return settings


def _files(environment: Mapping[str, str]) -> list[Path]:
    chosen = environment.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    home = Path(os.path.expanduser("~"))
    system = (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    folders = [*(Path(each, "pip") for each in system), Path("/etc")]
    if not os.path.exists(chosen):
        folders += (
            home / ".pip",
            Path(environment.get("XDG_CONFIG_HOME") or home / ".config", "pip"),
        )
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
