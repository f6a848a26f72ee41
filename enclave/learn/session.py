"""One `enclave learn`, from a project's folder to the text of its proposed manifest."""

import asyncio
import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from attest.base.documents.syntax import parse_toml
from attest.base.files import read_limited, write_whole
from attest.base.text import as_text
from attest.errors import BadInput
from enclave.base.home import make_private, state_folder
from enclave.base.leftovers import temporary_folder
from enclave.guest.masking import Masker
from enclave.learn import document
from enclave.learn.access import Access, Options
from enclave.learn.changes import Proposal
from enclave.learn.observations import Observations
from enclave.learn.proposal import propose
from enclave.learn.tree import Tree
from enclave.learn.trial import Streams, run_once
from enclave.manifest.load import MAX_MANIFEST, read_manifest
from enclave.services.gateway.dial import Resolve, system_resolve


class Learned(NamedTuple):
    """What the run did, and the manifest that allows it."""

    seen: Observations
    proposal: Proposal
    text: str


class Session:
    """`path` is the manifest's. If there is none, `first_text` gives its [agent] table."""

    def __init__(
        self,
        path: Path,
        first_text: Callable[[], str],
        options: Options,
        environment: Mapping[str, str],
    ) -> None:
        self.path, self._saved = path, _read(path)
        self._text = first_text() if self._saved is None else as_text(self._saved, str(path))
        self.access = Access(parse_toml(self._text.encode(), path), path, options, environment)

    async def learn(
        self,
        streams: Streams,
        progress: Callable[[str], None],
        on_start: Callable[[Tree], asyncio.Event],
        resolve: Resolve = system_resolve,
    ) -> Learned:
        """Build, and run once. `on_start` is called in between, and gives an event to stop by."""
        # Beside the staged bundles, where programs can run and no agent can be given the folder.
        with temporary_folder("run-", make_private(state_folder() / "dev" / "learning")) as folder:
            tree = Tree(self.access, folder, progress)
            await tree.unpack()
            seen = await run_once(self.access, tree, streams, on_start(tree), resolve)
        proposal = propose(self.access, seen, tree)
        text = document.changed(self._text, proposal.changes) if proposal.changes else self._text
        try:
            read_manifest(parse_toml(text.encode(), self.path), self.path)
        except BadInput as problem:
            proposal.gaps.append(f"The manifest needs an edit: {self._masked(problem.cause)}")
        return Learned(seen, proposal, text)

    def diff(self, text: str) -> str:
        """A unified diff from the manifest as it is saved, in which a secret would be masked."""
        old, name = ("", os.devnull) if self._saved is None else (self._text, str(self.path))
        before, after = (
            each.removesuffix("\n").split("\n") if each else [] for each in (old, text)
        )
        difference = difflib.unified_diff(before, after, name, str(self.path), lineterm="")
        return self._masked("\n".join(difference))

    def write(self, text: str) -> None:
        """Replace the manifest, with its own line ends and mode, unless it was edited meanwhile."""
        if _read(self.path) != self._saved:
            cause = f"{self.path} changed during the run, so it is left as it is."
            raise BadInput(cause, "Take the changes from the diff, or learn again.")
        ending = "\r\n" if b"\r\n" in (self._saved or b"").replace(b"\0", b"") else "\n"
        mode = 0o644 if self._saved is None else self.path.stat().st_mode & 0o777
        write_whole(self.path.resolve(), text.replace("\n", ending).encode(), mode)

    def _masked(self, text: str) -> str:
        masker = Masker(self.access.redactor.whole)
        return masker.feed(text.encode(errors="replace"), last=True).decode(errors="replace")


def _read(path: Path) -> bytes | None:
    return read_limited(path, MAX_MANIFEST, "the manifest") if os.path.lexists(path) else None
