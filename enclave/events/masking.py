"""Keeps a run's secrets out of the paths and host names that its denials quote. No I/O.

With fingerprints of every secret, only the labels and path components that hold a part of one are
masked. A hardware broker's guest gives none, because they would let the host test guesses. Then
every name is withheld, except for the part that the manifest spells out.
"""

import hmac
import re

from msgspec.structs import replace

from attest.base.net.hosts import patterns_for
from attest.errors import Refused
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.contract.messages import Fingerprints
from enclave.events.network import OTHER_SERVER
from enclave.events.report import MAX_TEXT, WITHHELD, Event
from enclave.guest import fingerprints

MAX_FINGERPRINTS = 2**18
_SHORTEST_CUT = 255  # the gateway cuts a name to this length


class NameMasker:
    """One for each run. A run with no secrets has its names shown as they are."""

    def __init__(self, config: BundleConfig) -> None:
        self._config = config
        self._hosts = {rule.host for rule in config.network} | {layout.BROKER_ADDRESS[0]}
        self._awaited = {secret.name for secret in config.secrets}
        self._salt = b""
        self._secrets: dict[bytes, str] = {}  # each one's name, by its fingerprints
        self._lengths: set[int] = set()
        self._unusual = False

    def add(self, told: Fingerprints, *, agent_runs: bool) -> None:
        """Take some or all of the fingerprints of one secret's value."""
        # The salt comes before the agent runs. An agent that could add these could hide any name.
        if not (self._salt or agent_runs):
            self._salt = told.salt
        names = [each.name for each in self._config.secrets]
        if told.secret not in names or not hmac.compare_digest(told.salt, self._salt):
            raise Refused("bad-fingerprints", "These fingerprints are not the guest's.")
        self._awaited.discard(told.secret)
        self._unusual |= told.unusual
        self._lengths.add(told.length)
        if len(self._secrets) <= MAX_FINGERPRINTS:
            size = fingerprints.DIGEST_BYTES
            for at in range(0, len(told.digests), size):
                self._secrets[told.digests[at : at + size]] = told.secret

    def event(self, event: Event) -> Event:
        """The event with each name that the agent chose as it may be shown."""
        words, before_name, server = event.reason.partition(OTHER_SERVER)
        reason = words + before_name + self.host(server)
        return replace(event, reason=reason, host=self.host(event.host), path=self.path(event.path))

    def host(self, name: str) -> str:
        """A host name or an address, as it may be shown."""
        if not name or name in self._hosts:
            return name
        if (masked := self._masked(name)) is not None:
            return masked
        wildcard = next((each for each in patterns_for(name) if each in self._hosts), "")
        return WITHHELD + wildcard.removeprefix("*")

    def path(self, path: str) -> str:
        """An absolute path, as it may be shown."""
        folders = [folder.path for folder in self._config.files]
        if not path or path in folders:
            return path
        if (masked := self._masked(path)) is not None:
            return masked
        given = next((folder for folder in folders if path.startswith(f"{folder}/")), "")
        return f"{given}/{WITHHELD}"

    def words(self, text: str) -> str:
        """A sentence that may quote the agent, as it may be shown."""
        masked = self._masked(text) if text else text
        return WITHHELD if masked is None else masked

    def _masked(self, name: str) -> str | None:
        """None if there is no telling where in it a secret may be."""
        if not self._config.secrets:
            return name
        if self._awaited or len(self._secrets) > MAX_FINGERPRINTS:
            return None
        if self._unusual and not fingerprints.is_plain(name):
            return None
        marks = self._marks(name[:MAX_TEXT])
        shown: list[str] = []
        last_mask = None
        for part in re.finditer(r"([./]*)([^./]*)", name[:MAX_TEXT]):
            mask = next((marks[at] for at in range(*part.span(2)) if at in marks), None)
            if mask is None or mask != last_mask:  # one mask for a secret that has several parts
                shown += part[1], mask or part[2]
            last_mask = mask
        return "".join(shown) + ("..." if len(name) > MAX_TEXT else "")

    def _marks(self, name: str) -> dict[int, str]:
        """The mask for each character that is, or may be, of a secret."""
        letters = fingerprints.letters(name)
        kept = "".join(letter for _, letter in letters)
        marks = {}
        if len(name) >= _SHORTEST_CUT:  # a cut may have left too little of a secret to recognise
            marks = {at: WITHHELD for at, _ in letters[1 - fingerprints.PIECE :]}
        for length in self._lengths:
            for start in range(len(kept) - length + 1):
                digest = fingerprints.fingerprint(self._salt, kept[start : start + length])
                if secret := self._secrets.get(digest):
                    marks |= {at: f"[secret {secret}]" for at, _ in letters[start : start + length]}
        return marks
