"""The end of a run: last work, then one signed statement that the broker countersigns.

It happens once, in the first process only: after the agent's own threads and exit handlers, or on
a SIGTERM that the agent does not handle. Our modules have left `sys.modules` by then, so a hook
must already have imported all that it needs.
"""

import _thread
import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Mapping
from time import monotonic, sleep
from typing import Any

from attest.wire import closing as wire
from enclave.guest.agent import Uncaught
from enclave.guest.failures import Failure, Outage
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink
from enclave.guest.renewal import backoff, stop_renewing
from enclave.guest.termination import SIGTERM, Termination

__all__ = ["Closing", "at_end"]

Hook = Callable[[], Mapping[str, Mapping[str, str]] | None]

_TIMEOUT = 5.0  # seconds for one attempt
_PATIENCE = 5.0  # for a broker to come back
_PATIENCE_FOR_RECEIPT = 60.0
_SIGINT = 2
_MAX_WORDS, _MAX_CHARACTERS = 256, 1024  # that a receipt takes
# These write their last part only when closed, as Python's finalizers would do.
_ARCHIVES = {
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "zipfile": "ZipFile",
    "shelve": "Shelf",
    "dbm.dumb": "_Database",
}

_hooks: list[Hook] = []


def at_end(hook: Hook) -> None:
    """Call `hook` at the end, in the order of these calls.

    It may return {"inputs": {path: digest}, "outputs": {path: digest}}. If it raises, the run does
    not pass for clean. The host sees a `Failure`'s cause, and only the type of anything else.
    After SIGTERM it may run in any thread, while the agent's others still do, and must take
    no lock that the agent may hold, such as `sys.stdout`'s.
    """
    _hooks.append(hook)


class Closing:
    """`order` is the runner's."""

    def __init__(self, attester: Attester, manifest: bytes, order: dict[str, Any]) -> None:
        self._attester, self._manifest, self._order = attester, manifest, order
        self._first_process = os.getpid()
        self._outcome: tuple[str, int] | None = None
        self._begun: dict[str, tuple[int, str]] = {}  # by which thread, and for which ending
        self._too_early = False
        self.termination = Termination(self._on_sigterm)
        atexit.register(self._on_exit)  # the first, so it runs after the agent's own

    def note_exit(self, leaving: BaseException) -> None:
        """The main thread is leaving by this. Work out its status, as Python is about to."""
        if isinstance(leaving, SystemExit):
            code = leaving.code
            status = 0 if code is None else _low_byte(code) if isinstance(code, int) else 1
        else:
            status = 128 + _SIGINT if isinstance(leaving, KeyboardInterrupt) else 1
        raised = isinstance(leaving, Uncaught) or not isinstance(leaving, SystemExit)
        self._outcome = wire.RAISED if raised else wire.EXITED, status
        if self._too_early:
            atexit.register(self._on_exit)

    def terminate_at(self, deadline: float) -> None:
        """Close then, on the monotonic clock, even if the agent has caught SIGTERM and runs on."""

        def wait() -> None:
            sleep(max(0.0, deadline - monotonic()))
            self._on_sigterm()

        _thread.start_new_thread(wait, ())

    def _on_exit(self) -> None:
        if self._outcome is None:  # the agent has called the exit handlers itself, and runs on
            self._too_early = True
        elif os.getpid() == self._first_process and self._is_first(self._outcome[0]):
            self._close(*self._outcome)

    def _on_sigterm(self) -> None:
        if os.getpid() != self._first_process:  # forked by native code
            os._exit(128 + SIGTERM)
        if self._is_first(wire.TERMINATED):
            try:
                self._close(wire.TERMINATED, 128 + SIGTERM)
            finally:
                os._exit(128 + SIGTERM)

    def _is_first(self, ending: str) -> bool:
        """While another thread closes after SIGTERM, this one waits here for the process to end."""
        ours = _thread.get_ident(), ending
        first = self._begun.setdefault("closing", ours)  # atomic, and safe in a signal handler
        while first[1] == wire.TERMINATED and first[0] != ours[0]:
            sleep(_TIMEOUT)
        return first is ours

    def _close(self, ending: str, status: int) -> None:
        if _hooks and ending != wire.TERMINATED:
            _flush_open_files()
        found, failures = _run_hooks()
        stop_renewing()  # no sooner: a hook may take longer than a lease lasts
        attester = self._attester
        request = {
            **attester.sign_closing(
                self._manifest, ending=ending, exit_status=status, failures=failures, **found
            ),
            "reported": {
                "backend": _text(self._order["backend"]),
                "args": [_text(word) for word in self._order["args"][:_MAX_WORDS]],
            },
        }
        try:
            _tell_runner("closed", countersignature=self._send(request))
        except Failure as failure:
            trouble = " ".join([*failures, failure.cause])[:_MAX_CHARACTERS]
            refused = not isinstance(failure, Outage)
            _tell_runner(
                "unclosed", refused=refused, code=failure.code, cause=trouble, whole=not failures
            )

    def _send(self, request: Mapping[str, object]) -> str:
        attester = self._attester
        patience = _PATIENCE_FOR_RECEIPT if self._order["needs_closing"] else _PATIENCE
        deadline, attempt = min(monotonic() + patience, attester.lease_lapses), 0
        while True:
            try:
                return attester.close(request, _TIMEOUT)
            except Outage:
                if attempt and monotonic() >= deadline:
                    raise
            if attempt:  # the first try may only have found its kept connection dead
                sleep(backoff(attempt - 1, 1.0))
            attempt += 1


def _run_hooks() -> tuple[dict[str, dict[str, str]], list[str]]:
    found: dict[str, dict[str, str]] = {"inputs": {}, "outputs": {}}
    failures = []
    for hook in _hooks:
        try:
            for kind, digests in (hook() or {}).items():
                found[kind].update(digests)
        except Failure as failure:
            failures.append(_text(failure.cause))
        except BaseException as error:  # noqa: BLE001 (the statement must say so, whatever it was)
            # Not its message, nor the name of a class of the agent's: either could hold data.
            known = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            failures.append(f"The guest's last work failed with {known.__name__}.")
    return found, failures


def _flush_open_files() -> None:
    """Python would, but only after the hooks have read the folders."""
    layers = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    gc.unfreeze()  # or they are not listed
    known = (getattr(sys.modules.get(module), name, None) for module, name in _ARCHIVES.items())
    archives = tuple(each for each in known if isinstance(each, type))
    wanted = layers + archives
    found = [each for each in gc.get_objects() if issubclass(type(each), wanted)]
    for kinds, action in (layers, "flush"), (archives, "close"), (layers, "flush"):
        for each in reversed(found):  # the newer wraps the older
            try:
                if isinstance(each, kinds) and getattr(each, "writable", lambda: True)():
                    getattr(each, action)()
            except Exception:  # noqa: BLE001, S112 (closed or full: Python passes over that too)
                continue


def _tell_runner(kind: str, **fields: object) -> None:
    try:
        with RunnerLink(_TIMEOUT) as runner:
            runner.ask(kind, **fields)
    except (Failure, OSError, ValueError):
        return  # then it reports a run that did not close


def _low_byte(code: int) -> int:
    return code & 0xFF if -(2**63) <= code < 2**63 else 0xFF


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()[:_MAX_CHARACTERS]
