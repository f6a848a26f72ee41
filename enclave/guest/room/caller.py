"""The agent's side of a call. No text of the host's choosing comes out of it: a model reads it."""

import json
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import kbs, rooms, statements
from attest.wire.keys import CURVE, from_jwk, to_jwk
from enclave.contract import rooms as terms
from enclave.guest.delivery import delivered
from enclave.guest.failures import Failure, Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.room.line import Ended, Line
from enclave.guest.room.result import CodeResult
from enclave.guest.room.screen import find_secret, plain_text

_BROKER_TIMEOUT = 20.0
_EXIT_CODES = range(-64, 256)
_DEATHS = ("time-limit", "memory-limit", "process-limit", "crashed")
_REFUSALS = {
    "too-many-calls": "This run has used all the calls that `calls` under [exec] allows.",
    "bad-voucher": "The room was not shown the broker's voucher for this call.",
    "forged-snippet": "The room was given something other than this call's snippet.",
}


class Caller:
    def __init__(self, attester: Attester, config: dict[str, Any]) -> None:
        self._attester = attester
        self._limits = config["exec"]
        self._broker = from_jwk(config["broker"]["statement_key"])

    def run_code(self, passed: dict[str, bytes]) -> tuple[object, ...]:
        """Run the script in `passed` in a fresh room, and return the fields of a `CodeResult`."""
        for name, content in passed.items():
            if secret := find_secret(name.encode() + b"\n" + content, delivered.copy()):
                raise Refusal(
                    "secret-in-snippet",
                    f"The snippet or one of its files holds the secret {secret!r}.",
                )
        try:
            with Line(terms.ROOMS_ADDRESS) as runner:
                return tuple(self._call(runner, passed))
        except Ended as ended:
            failure = _failure(str(ended))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            failure = _failure("")
        raise failure  # out here, so that no traceback shows what the host sent

    def _call(self, runner: Line, files: dict[str, bytes]) -> CodeResult:
        key = ec.generate_private_key(CURVE)
        wish = {"lease": self._attester.lease["id"], "caller": to_jwk(key.public_key())}
        evidence = json.loads(runner.exchange("wish", json.dumps(wish)))
        voucher = self._voucher({"caller": wish["caller"], "evidence": evidence})
        vouched = statements.verify(rooms.VOUCHER, voucher, self._broker)
        # A grant may name the rooms of several builds. This build has one.
        if not {**wish, "measurement": self._limits["measurement"]}.items() <= vouched.items():
            raise Refusal("wrong-room", "The room is not the one that this bundle pins.")
        room = from_jwk(vouched["room"])
        snippet = rooms.seal(rooms.SNIPPET, files, key, room)
        try:
            sealed = runner.exchange("snippet", f"{voucher} {snippet}")
        except Ended as ended:
            if str(ended) in _DEATHS:
                return CodeResult(str(ended), signed=False)
            raise
        try:
            result = rooms.unseal(rooms.RESULT, sealed, room, key)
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
    if any(find_secret(each[: cap + terms.LOOK_AHEAD_BYTES], delivered.copy()) for each in streams):
        return CodeResult("withheld", code)
    texts = [plain_text(each[:cap]).encode() for each in streams]  # escapes add to the length
    cut |= any(len(text) > cap for text in texts)
    stdout, stderr = (text[:cap].decode(errors="ignore") for text in texts)
    outcome = "time-limit" if code is None else "crashed" if code < 0 else "exited"
    return CodeResult(outcome, code, stdout, stderr, cut)
