"""The [[files]] entries that a run needs."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path, PurePosixPath

from attest.errors import BadInput
from enclave.builder import recognition
from enclave.builder.ignore import GIT_IGNORE_NAME, IGNORE_NAME
from enclave.bundle.index import is_within
from enclave.contract.layout import AGENT_FOLDER
from enclave.learn.access import Access
from enclave.learn.changes import Change, Proposal
from enclave.learn.observations import Observations
from enclave.learn.redaction import looks_random
from enclave.manifest import values
from enclave.manifest.keys import MAX_ENTRIES

NEW_FOLDERS = "enclave-data"  # in the project, for a folder that has no safe place there

_PACKAGES = "node_modules"
_HISTORY = "it holds the whole history, and may hold credentials"
_CODE = re.compile(r".*\.(pyi?|pth|so|sh|[cm]?js|ts|toml|lock|pem)")


def propose_folders(
    proposal: Proposal,
    access: Access,
    seen: Observations,
    agent_files: Collection[str],
    left_out: Mapping[str, str],
) -> None:
    """`agent_files` are the bundle's, and `left_out` is what the build kept out of it."""
    folders = _Folders(proposal, access, agent_files)
    written = sorted({*seen.used("write", "make-folder", "remove"), *seen.changed})
    folders.given({use.path for use in seen.paths} | seen.missing, written)
    folders.written(written, set(seen.used("make-folder")), set(seen.used("remove")))
    folders.made(seen.must_be_new)
    folders.missed(seen.missing - set(written), left_out)


class _Folders:
    def __init__(self, proposal: Proposal, access: Access, agent_files: Collection[str]) -> None:
        self._proposal, self._access, self._project = proposal, access, access.given.folder
        self._shown = access.redactor.shown
        self._agent_files = agent_files
        self._with_files = {str(each) for path in agent_files for each in _parents(path)}
        code = filter(_CODE.fullmatch, agent_files)
        self._with_code = {str(each) for path in code for each in _parents(path)}
        self._modes = {folder.path: folder.mode for folder in access.given.files}
        self._taken = {*access.given.host_folders.values(), *access.given.measured_folders.values()}
        self._room = MAX_ENTRIES - len(self._modes)
        self._proposed: list[str] = []

    def given(self, used: Collection[str], written: Collection[str]) -> None:
        """The manifest's own folders, and those of the options."""
        before = {folder.path: folder.mode for folder in self._access.before.files}
        pairs = zip(self._modes, self._access.document["files"], strict=True)
        for number, (path, entry) in enumerate(pairs):
            writes = entry.get("mode") == "write" and any(is_within(p, path) for p in written)
            why = "the agent wrote here" if writes else "the agent read here"
            if not any(is_within(each, path) for each in used):
                if path in before:
                    self._proposal.unused.append(path)
            elif path not in before:
                source = entry.get("from") or self._new_source(path)
                mode = "write" if writes else "read"
                self._add({"path": path, "from": source, "mode": mode}, why)
            elif writes and before[path] != "write":
                change = Change("set", ("files", number, "mode"), "write", why)
                self._proposal.changes.append(change)

    def written(self, paths: list[str], folders: set[str], removed: set[str]) -> None:
        wanted: dict[str, None] = {}
        for path in paths:
            if given := self._given(path):
                if self._modes[given] != "write":
                    self._refuse(f"writing to {given}, which is read-only", "--writable", given)
            elif not is_within(path, AGENT_FOLDER):
                folder = path if path in folders else os.path.dirname(path)
                self._refuse(f"writing {self._shown(path)}", "--writable", folder)
            elif place := self._folder_for(path, path in folders):
                wanted[place] = None
            else:
                self._gap(f"It wrote {self._shown(path)}, beside its code, which is read-only")
        for folder in wanted:
            if any(str(each) in wanted for each in _parents(folder)):
                continue
            if folder in removed:
                self._gap(f"It removed or renamed {self._shown(folder)}, which must be a mount")
            elif not self._can_be_named(folder) or self._room <= 0:
                self._gap(f"It wrote in {self._shown(folder)}, which a manifest cannot name")
            else:
                self._room -= 1
                self._propose_writable(folder)

    def made(self, must_be_new: set[str]) -> None:
        """A mount and the folders above it are there before an ordinary run starts."""
        there = {str(each) for path in self._proposed for each in (path, *_parents(path))}
        for folder in sorted(must_be_new & there - self._with_files):
            self._proposal.gaps.append(
                f"It made {self._shown(folder)} as a new folder, but a mount is there from the "
                "start, so that call will raise FileExistsError. Make it with exist_ok=True."
            )

    def missed(self, paths: Collection[str], left_out: Mapping[str, str]) -> None:
        """Tell of what is on this machine, and so would have been there without the jail."""
        for path in sorted(paths):
            if self._given(path):
                continue
            if not is_within(path, AGENT_FOLDER):
                if os.path.exists(path):
                    folder = path if os.path.isdir(path) else os.path.dirname(path)
                    self._refuse(f"reading {self._shown(path)}", "--mount", folder, folder)
                continue
            inner = PurePosixPath(path).relative_to(AGENT_FOLDER)
            name = next(
                (str(each) for each in (inner, *inner.parents) if str(each) in left_out), ""
            )
            if name and os.path.lexists(self._project / inner):
                why = _HISTORY if name == ".git" else left_out[name]
                what = f"reading {self._shown(name)}, which a build leaves out: {why}"
                if name.startswith(".env"):
                    what += ". Export its variables instead"
                if PurePosixPath(name).name == _PACKAGES and why.startswith(GIT_IGNORE_NAME):
                    # As a mount, it would be the host's to change.
                    remedy = f"To measure it, add the line !{_PACKAGES} to {IGNORE_NAME}"
                    self._proposal.refused.append(f"{what}. {remedy}")
                    continue
                source = os.path.relpath(self._project / name)
                self._refuse(what, "--mount", f"{AGENT_FOLDER}/{name}", source)

    def _given(self, path: str) -> str | None:
        return next((each for each in self._modes if is_within(path, each)), None)

    def _folder_for(self, path: str, is_folder: bool) -> str | None:
        """The outermost folder that the bundle has nothing in, or else the nearest without code."""
        chain = [*([path] if is_folder else []), *map(str, _parents(path))][:-2]
        usable = [
            folder
            for folder in chain
            if folder not in self._with_code and not any(is_within(p, folder) for p in self._modes)
        ]
        empty = [folder for folder in usable if folder not in self._with_files]
        return empty[-1] if empty else usable[0] if usable else None

    def _propose_writable(self, folder: str) -> None:
        """A later run gets no file of the project's that this one did not have."""
        name = folder.removeprefix(f"{AGENT_FOLDER}/")
        own, why = self._project / name, "the agent wrote here"
        is_plain = not any(p[0] == "." or recognition.by_name(p) for p in name.split("/"))
        held = (f"{at}/{each}" for at, _, files in os.walk(own) for each in files)
        inside = (f"{folder}{each.removeprefix(str(own))}" for each in held)
        others = (p for p in inside if p not in self._agent_files and not p.endswith("/.gitignore"))
        is_free = own.resolve() == own and not own.is_file() and not self._is_taken(own)
        if is_plain and is_free and not any(others):
            self._taken.add(own)
            source = name
            if folder in self._with_files:
                why += "; the files that it holds are no longer measured"
        else:
            source = self._new_source(folder)
            if os.path.lexists(own):
                why += "; the project's own folder has files that the run was not given"
        self._add({"path": folder, "from": source, "mode": "write"}, why)

    def _new_source(self, path: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", path.removeprefix(f"{AGENT_FOLDER}/")).strip("-")
        names = (
            f"{NEW_FOLDERS}/{stem[:60] or 'folder'}{f'-{n}' if n > 1 else ''}" for n in count(1)
        )
        places = (self._project / name for name in names)
        place = next(p for p in places if not os.path.lexists(p) and p not in self._taken)
        self._taken.add(place)
        return str(place.relative_to(self._project))

    def _is_taken(self, place: Path) -> bool:
        named = (*self._taken, *self._access.given.ca_files, self._access.given.requirements)
        return any(p and (p.is_relative_to(place) or place.is_relative_to(p)) for p in named)

    def _can_be_named(self, path: str) -> bool:
        try:
            values.guest_folder(path)
        except BadInput:
            return False
        return len(path) <= 255 and not (self._access.redactor.find(path) or looks_random(path))

    def _add(self, entry: dict[str, object], why: str) -> None:
        self._proposed.append(str(entry["path"]))
        self._proposal.add("files", {**entry, "why": why}, why)

    def _refuse(self, what: str, option: str, path: str, source: str | None = None) -> None:
        """Credentials and whole homes get no suggestion, because the agent chose the path."""
        found = [recognition.by_name(part) for part in path.split("/")]
        is_private = any(each and each.confidential for each in found)
        if source:
            is_private |= Path.home().is_relative_to(source) or not os.path.isdir(source)
        if self._can_be_named(path) and not is_private:
            what += f". To give it: {option} {shlex.quote(f'{path}={source}' if source else path)}"
        self._proposal.refused.append(what)

    def _gap(self, what: str) -> None:
        self._proposal.gaps.append(f"{what}. Have it write below /tmp, or in a folder for output.")


def _parents(path: str) -> list[PurePosixPath]:
    return list(PurePosixPath(path).parents)
