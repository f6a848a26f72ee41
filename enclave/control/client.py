"""Reaches the runs of other processes. It blocks, and imports little, so that a kill is quick."""

import base64
import json
import os
import re
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from attest.base.files import opened
from attest.errors import BadInput, Refused, Unavailable
from enclave.base.home import state_folder
from enclave.control import channel
from enclave.control.channel import FORMAT, RunInfo, has_other_runner

ID_LENGTH = 12
_ROLL_OUT_SECONDS = 86400.0  # the runner holds each step to a limit of its own
# For room in a queue that another user may be filling.
_BACKLOG_WAIT = struct.pack("2l", 0, 200_000)


class Answer(NamedTuple):
    """What all the runners said, put together."""

    runs: list[RunInfo]  # those listed, or acted on
    closed: int  # connections, by a withdrawal
    silent: list[str]  # a sentence for each runner that gave no answer; its runs are unknown


def list_runs(home: Path | None = None) -> Answer:
    """The live runs of every runner that keeps its state in `home`, by default ENCLAVE_HOME."""
    return _ask(home, do="list", id=None)


def kill(run: str, home: Path | None = None) -> Answer:
    """Return once every process of the run is gone. `run` is its id, or a unique start of it."""
    return _ask_about(run, home, do="kill")


def kill_all(home: Path | None = None) -> Answer:
    """Kill every run that `list_runs` would show, and return once they are gone."""
    return _ask(home, do="kill", id=None)


def withdraw(run: str, rule: str, home: Path | None = None) -> Answer:
    """Withdraw the rule HOST:PORT, or all rules for HOST, and close the connections it allowed."""
    return _ask_about(run, home, do="withdraw", rule=rule)


def replace(run: str, bundle: Path, seconds: float, home: Path | None = None) -> Answer:
    """Roll `bundle` out in place of a service's run, and return the new run once the old has ended.

    The new build has `seconds` to attest, and as many to start. Raises Refused if it fails.
    """
    path = base64.b64encode(os.fsencode(bundle.absolute())).decode()
    return _ask_about(run, home, do="replace", bundle=path, seconds=seconds)


def _ask_about(typed: str, home: Path | None, **request: object) -> Answer:
    run = typed.strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{1,{ID_LENGTH}}}", run):
        raise BadInput(f"{typed[:80]!r} is not the id of a run.", "`enclave ps` lists them.")
    if len(run) < ID_LENGTH:
        listed = list_runs(home)
        ids = [each["id"] for each in listed.runs if each["id"].startswith(run)]
        if len(ids) > 1:
            raise BadInput(f"{run} could be any of {', '.join(ids)}.", "Give more of the id.")
        if not ids:
            raise _not_found(run, listed)
        run = ids[0]
    answer = _ask(home, id=run, **request)
    if not answer.runs:
        raise _not_found(run, answer)
    return answer


def _not_found(run: str, answer: Answer) -> BadInput | Unavailable:
    if answer.silent:
        return Unavailable(f"No runner that answered has a run {run}.", "\n".join(answer.silent))
    return BadInput(
        f"There is no live run {run}.",
        "`enclave ps` lists the runs of this user and this ENCLAVE_HOME.",
    )


def _ask(home: Path | None, **request: object) -> Answer:
    """All runners are asked before any is waited for, so that one that hangs delays no kill."""
    home = home or state_folder()
    line = json.dumps({"format": FORMAT, **request}).encode() + b"\n"
    if len(line) > channel.MAX_REQUEST_BYTES:
        raise BadInput(f"The request is longer than {channel.MAX_REQUEST_BYTES:,} bytes.")
    silent: list[str] = []
    with ExitStack() as held:
        waiting = held.enter_context(selectors.DefaultSelector())
        names = _names(home)
        for name in names:
            connection = held.enter_context(socket.socket(socket.AF_UNIX))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _BACKLOG_WAIT)
            try:
                connection.connect(f"\0{name}")
                pid, uid = channel.peer_of(connection)
                if _is_ours(uid, home):
                    connection.sendall(line)
                    waiting.register(connection, selectors.EVENT_READ, (name, pid, bytearray()))
            except BlockingIOError:
                silent.append(f"The socket @{name} accepts no connection.")
            except ConnectionError:
                pass  # it has just exited
        replies = _collect(waiting, home, silent, is_slow=request["do"] == "replace")
    if _has_unseen_runner(home, names):
        silent.append(
            "A runner with this ENCLAVE_HOME is out of this command's reach, as in another "
            "container or network namespace. Give the command there."
        )
    runs = sorted((run for each in replies for run in each["runs"]), key=lambda r: -r["seconds"])
    return Answer(runs, sum(each["closed"] for each in replies), silent)


def other_homes(home: Path | None = None) -> int:
    """How many runners in sight keep their state elsewhere, and so are never asked."""
    ours = channel.name_prefix(home or state_folder())
    return sum(not name.startswith(ours) for name in _listed("enclave-runner/[0-9a-f]{32}/"))


def _names(home: Path) -> list[str]:
    return _listed(channel.name_prefix(home))


def _listed(prefix: str) -> list[str]:
    listed = Path("/proc/net/unix").read_bytes().decode("latin-1")
    return sorted(set(re.findall(rf" @({prefix}[0-9a-f]{{16}})$", listed, re.MULTILINE)))


def _has_unseen_runner(home: Path, names: list[str]) -> bool:
    with suppress(FileNotFoundError), opened(home, os.O_RDONLY | os.O_DIRECTORY) as folder:
        # Look twice, because it may have only just started.
        return has_other_runner(folder, names) and has_other_runner(folder, _names(home))
    return False


def _is_ours(uid: int, home: Path) -> bool:
    """Anyone can take a name. Root, too, trusts only itself and the owner of `home`."""
    with suppress(OSError):
        return uid == os.geteuid() or (os.geteuid() == 0 and uid == os.stat(home).st_uid)
    return False


def _collect(
    waiting: selectors.BaseSelector, home: Path, silent: list[str], *, is_slow: bool
) -> list[dict[str, Any]]:
    replies, hung_up = [], []
    deadline = time.monotonic() + (_ROLL_OUT_SECONDS if is_slow else channel.ANSWER_SECONDS)
    while waiting.get_map() and (left := deadline - time.monotonic()) > 0:
        for key, _ in waiting.select(left):
            received = b""
            with suppress(ConnectionError):
                received = os.read(key.fd, 2**16)
            name, _, reply = key.data
            reply.extend(received)
            if not received or received.endswith(b"\n") or len(reply) > channel.MAX_REPLY_BYTES:
                waiting.unregister(key.fd)
                if reply:
                    replies.append(_decode(reply))
                elif name in _names(home):  # else it exited, and its runs with it
                    hung_up.append(key)
    for _, pid, _ in (key.data for key in (*hung_up, *waiting.get_map().values())):
        silent.append(f"The runner {pid} does not answer. `kill -9 {pid}` ends it and its runs.")
    return replies


def _decode(line: bytes) -> dict[str, Any]:
    try:
        reply: dict[str, Any] = json.loads(line)
        readable = reply["format"] == FORMAT
    except (ValueError, RecursionError, KeyError, TypeError):
        readable = False
    if not readable:
        raise Unavailable(
            "A runner gave an answer that this release cannot read.",
            "Use the release of enclave-runner that started the run.",
        )
    if "code" in reply:
        raise Refused(reply["code"], reply["error"], reply["remedy"])
    if "error" in reply:
        raise BadInput(reply["error"], reply["remedy"])
    return reply
