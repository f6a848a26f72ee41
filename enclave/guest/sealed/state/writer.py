"""Restores a state's last checkpoint, and commits new ones.

The host reads every `Failure`, so none may name a file of the agent's.
"""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attest.wire.checkpoints import Start, digest_of, name_of
from attest.wire.encoding import b64
from enclave.contract.sealed import checkpoint, envelope
from enclave.contract.sealed.archive import Malformed, NewerFormat
from enclave.guest.failures import Failure, Outage, Refusal
from enclave.guest.sealed.state.host import Host, Missing
from enclave.guest.sealed.state.mirror import Mirror
from enclave.guest.sealed.state.source import Source

_GO_BACK = "Or the owner goes back to an earlier one, with `enclave broker state restore`."


class Writer:
    """One run's end of a state. `ask` sends a commit to the broker, and returns its answer."""

    def __init__(
        self,
        outputs: Mapping[str, Sequence[str]],
        start: Start | None,
        lease: str,
        source: Source,
        host: Host,
        ask: Callable[[Mapping[str, object]], Mapping[str, Any]],
    ) -> None:
        self._folders, self._source, self._host, self._ask = list(outputs), source, host, ask
        # One checkpoint holds every folder, so it is only for those who may read them all.
        first, *others = outputs.values()
        self._recipients = [each for each in first if all(each in to for to in others)]
        if not self._recipients:  # a run that needs its state then does not start
            raise Outage("no-recipient", "The outputs have no recipient in common.")
        self._start, self._lease = start, lease
        self._head = start["head"] if start else ""
        self._mirror = Mirror(self._folders, source, host)
        self._committed = -1  # the mirror's count of changes at the head
        self._unanswered: tuple[dict[str, Any], int] | None = None  # a request, and that count

    def restore(self, start: Start) -> Sequence[str]:
        """Fill the folders that the last checkpoint has, and return their paths."""
        try:
            self._host.tell(start["statement"])
            if not self._head:
                return []
            sealed = self._host.fetch("root", self._head)
            root = checkpoint.open_root(self._head, sealed, [start["key"]])
            if not set(root.folders) <= set(self._folders):
                cause = "The last checkpoint has a folder that this bundle lacks."
                raise Refusal("state-mismatch", cause, "Keep each sealed `write` folder's path.")
            self._mirror.restore(root)
        except Missing:
            cause = f"The host lacks all or part of the last checkpoint, {self._head}."
            remedy = f"Mount the folder that holds it, or copy that here. {_GO_BACK}"
            raise Refusal("checkpoint-missing", cause, remedy) from None
        except checkpoint.Altered as error:
            cause = f"The host's copy of the last checkpoint is not the committed one: {error}."
            raise Refusal("checkpoint-mismatch", cause, f"Put it back whole. {_GO_BACK}") from None
        except NewerFormat:
            cause = "The last checkpoint has a newer format than this bundle reads."
            raise Failure("sealed-input", cause, "Build it again with a newer release.") from None
        except Malformed:
            cause = "The last checkpoint was committed, but is not sound."
            raise Failure("sealed-input", cause, f"`enclave unseal` says why. {_GO_BACK}") from None
        except OSError as error:
            cause = (
                f"The last checkpoint cannot be unpacked: {os.strerror(error.errno or errno.EIO)}."
            )
            remedy = "Raise `memory` under [limits], and `disk` if it is set."
            raise Failure("sealed-input", cause, remedy) from None
        self._committed = self._mirror.changes
        return root.folders

    def commit(self, *, final: bool) -> int:
        """Return the number of a committed checkpoint of the folders as they are now, or later."""
        self._settle()
        try:
            self._offer(final)
        except (Missing, Malformed):  # the host has lost or spoilt a pack, so send everything
            self._mirror, self._committed = Mirror(self._folders, self._source, self._host), -1
            self._offer(final)
        self._settle()
        return int(self._head.partition("-")[0])

    def _offer(self, final: bool) -> None:
        self._mirror.catch_up(self._committed)
        if self._mirror.changes == self._committed and not final:
            return
        # A key for each checkpoint, so that an earlier run knows nothing that opens a later one's.
        key = envelope.new_key()
        sealed = checkpoint.seal_root(self._mirror.stored(), key, self._recipients)
        request = {
            "previous": self._head,
            "number": self._host.number,
            "digest": self._host.store("root", sealed).partition("-")[2],
            "final": final,
            "sealed_key": b64(checkpoint.seal_key(key, self._lease, self._recipients)),
            "key_digest": digest_of(key),
            "key": key if self._start and self._start["standing"] else None,
        }
        self._unanswered = request, self._mirror.changes

    def _settle(self) -> None:
        """The broker may have taken a request whose answer was lost, so only that one is sent."""
        if not self._unanswered:
            return
        request, changes = self._unanswered
        statement = str(self._ask(request)["statement"])
        self._head, self._committed = name_of(request["number"], request["digest"]), changes
        self._host.number += 1
        self._unanswered = None
        with suppress(Failure):  # it counts already, and the host can tidy up next time
            self._host.tell(statement)
