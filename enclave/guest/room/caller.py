"""The agent's side of a call. No text of the host's choosing comes out of it: a model reads it."""

import json

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import kbs, rooms, statements
from attest.wire.keys import CURVE, from_jwk, to_jwk
from enclave.contract.config import Exec
from enclave.contract.messages import RoomMessage
from enclave.contract.rooms import LOOK_AHEAD_BYTES, ROOMS_ADDRESS
from enclave.guest.delivery import delivered
from enclave.guest.failures import Failure, HostFailure, Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink
from enclave.guest.room.api import CodeResult
from enclave.guest.room.screen import find_secret, plain_text

_BROKER_TIMEOUT = 20.0
_EXIT_CODES = range(-64, 256)
_DEATHS = ("time-limit", "memory-limit", "process-limit", "crashed")
_UNUSABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_REFUSALS = {
    "too-many-calls": "This run has used all the calls that `calls` under [exec] allows.",
    "bad-voucher": "The room was not shown the broker's voucher for this call.",
    "forged-snippet": "The room was given something other than this call's snippet.",
}


class Caller:
    """Makes the agent's calls to clean rooms, from the supervisor."""

    def __init__(self, attester: Attester, limits: Exec) -> None:
        self._attester, self._limits = attester, limits

    def run_code(self, passed: dict[str, bytes]) -> tuple[object, ...]:
        """Run the script in `passed` in a fresh room, and return the fields of a `CodeResult`."""
        for name, content in passed.items():
            if secret := find_secret(name.encode() + b"\n" + content, delivered.copy()):
                raise Refusal(
                    "secret-in-snippet",
                    f"The snippet or one of its files holds the secret {secret!r}.",
                )
        try:
            with RunnerLink(ROOMS_ADDRESS, timeout=None) as runner:  # the runner keeps the time
                return tuple(self._call(runner, passed))
        except (HostFailure, *_UNUSABLE):
            failure = _failure("")
        raise failure  # out here, so that no traceback shows what the host sent

    def _call(self, runner: RunnerLink, files: dict[str, bytes]) -> CodeResult:
        key = ec.generate_private_key(CURVE)
        call = {"lease": self._attester.lease["id"], "caller": to_jwk(key.public_key())}
        reply = runner.ask(RoomMessage(kind="wish", body=json.dumps(call)))
        if "ended" in reply:
            raise _failure(reply["ended"])
        voucher = self._voucher({"caller": call["caller"], "evidence": json.loads(reply["body"])})
        vouched = statements.verify(rooms.VOUCHER, voucher, self._attester.statement_key)
        # A grant may name the rooms of several builds. This build has one.
        if not {**call, "measurement": self._limits["measurement"]}.items() <= vouched.items():
            raise Refusal("wrong-room", "The room is not the one that this bundle pins.")
        room = from_jwk(vouched["room"])
        snippet = rooms.seal(rooms.SNIPPET, files, key, room)
        reply = runner.ask(RoomMessage(kind="snippet", body=f"{voucher} {snippet}"))
        if reply.get("ended") in _DEATHS:
            return CodeResult(reply["ended"], signed=False)
        if "ended" in reply:
            raise _failure(reply["ended"])
        try:
            result = rooms.unseal(rooms.RESULT, reply["body"], room, key)
        except ValueError:
            raise Refusal("forged-result", "The result is not this call's room's.") from None
        return _screened(result, self._limits["output"])

    def _voucher(self, request: dict[str, object]) -> str:
        try:
            reply = self._attester.ask_as_holder(kbs.ROOM_PATH, request, _BROKER_TIMEOUT)
        except Failure as failure:
            kind, code = type(failure), failure.code  # its cause could quote the host's evidence
        else:
            return str(reply["voucher"])
        raise kind(code, f"The broker did not vouch for the room: {code}.", "See its audit log.")


def _failure(word: str) -> Failure:
    if word in _REFUSALS:
        return Refusal(word, _REFUSALS[word])
    return Outage("no-room", "The host provided no working room.", "The run's report says why.")


def _screened(result: dict[str, bytes], cap: int) -> CodeResult:
    """The snippet shares an enclave with the key that signed this, so none of it is believed."""
    claimed, truncated = json.loads(result["ending"])
    code = None if claimed is None else _EXIT_CODES[_EXIT_CODES.index(claimed)]
    streams = result["stdout"], result["stderr"]
    cut = bool(truncated) or any(len(stream) > cap for stream in streams)
    if any(find_secret(each[: cap + LOOK_AHEAD_BYTES], delivered.copy()) for each in streams):
        return CodeResult("withheld", code)
    texts = [plain_text(each[:cap]).encode() for each in streams]  # escapes add to the length
    cut |= any(len(text) > cap for text in texts)
    stdout, stderr = (text[:cap].decode(errors="ignore") for text in texts)
    outcome = "time-limit" if code is None else "crashed" if code < 0 else "exited"
    return CodeResult(outcome, code, stdout, stderr, cut)
