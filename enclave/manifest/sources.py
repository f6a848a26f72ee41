"""The files and folders on the owner's machine that a manifest names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from attest.base.documents import Place, did_you_mean, shown
from enclave.manifest.clashes import Entries

DEFAULT_REQUIREMENTS = ("requirements.txt", "pyproject.toml", "pylock.toml")


class Sources:
    """Finds each one, as an absolute path with no symlink in it, and notes what is wrong."""

    def __init__(self, folder: Path, values: Mapping[str, Any], top: Place) -> None:
        self._folder = folder
        self._found: list[tuple[Place, Path]] = []
        self.measured_folders: dict[str, Path] = {}
        self.host_folders: dict[str, Path] = {}
        self.requirements = self._find_code(values["agent"] or {}, top / "agent")
        self.ca_files = {
            n: self._find(rule["ca"], top / "network" / n / "ca", "file")
            for n, rule in enumerate(values["network"])
            if rule["ca"]
        }
        self._find_folders(values["files"], top / "files")

    def _find_code(self, agent: Mapping[str, Any], place: Place) -> Path | None:
        if (entry := agent.get("entry") or "").endswith(".py"):
            script = self._find(f"./{entry}", place / "entry", "file")
            if not script.is_relative_to(self._folder):
                (place / "entry").fault(
                    f"{shown(entry)} is a link out of the manifest's folder.", "Copy it in."
                )
        present = (name for name in DEFAULT_REQUIREMENTS if os.path.isfile(self._folder / name))
        requirements = agent.get("requirements") or next(present, None)
        return self._find(requirements, place / "requirements", "file") if requirements else None

    def _find_folders(self, folders: Entries, place: Place) -> None:
        writable: list[tuple[Place, Path]] = []
        for n, folder in enumerate(folders):
            at = place / n / "from"
            if folder["mode"] == "measured" and folder["from"]:
                self.measured_folders[folder["path"]] = self._find(folder["from"], at, "folder")
            elif folder["mode"] == "measured" and not at.faulty:
                at.fault("This is missing.", "Name the folder to copy into the bundle.")
            elif folder["mode"] and folder["from"]:
                # It need not exist here: the run may be on another machine.
                typed = self._typed(folder["from"])
                is_file = folder["sealed"] and os.path.isfile(typed)
                kind = "file" if is_file and folder["mode"] == "read" else "folder"
                source = self._find(folder["from"], at, kind, needed=False)
                # Links stay unresolved, for the jail to refuse: an agent may have left one.
                self.host_folders[folder["path"]] = Path(os.path.abspath(typed))
                if self._folder.is_relative_to(source):
                    at.fault(
                        f"{shown(folder['from'])} holds the manifest and the agent's code.",
                        'Use a folder of its own, like "out".',
                    )
                elif folder["mode"] == "write":
                    writable.append((at, source))
        # Or a run could change the next build, or leave a link for a mount.
        for (at, source), (other, path) in product(writable, self._found):
            if other is not at and path.is_relative_to(source):
                other.fault(f"This lies in {at.key}, which the agent can write to.", "Move it out.")

    def _typed(self, typed: str) -> Path:
        # The manifest is UTF-8, and so are its file names, whatever the locale says.
        return self._folder / os.path.expanduser(os.fsdecode(typed.encode()))

    def _find(self, typed: str, place: Place, kind: str, *, needed: bool = True) -> Path:
        path = Path(os.path.realpath(self._typed(typed)))
        self._found.append((place, path))
        if not os.path.exists(path):
            if needed:
                place.fault(f"There is no {kind} at {shown(str(path))}.", _suggest_similar(path))
        elif not (os.path.isdir if kind == "folder" else os.path.isfile)(path):
            place.fault(f"{shown(typed)} is not a {kind}.", f"Name a {kind}.")
        return path


def _suggest_similar(missing: Path) -> str:
    names = []
    with suppress(OSError):
        names = [name for name in os.listdir(missing.parent) if name.isprintable()]
    return did_you_mean(missing.name, names, "Paths are relative to the manifest.")
