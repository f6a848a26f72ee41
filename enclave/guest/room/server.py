"""The room's side of a call. It has no route to the broker: the caller carries its quote there."""

import json
import os
import signal

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import rooms, statements
from attest.wire.encoding import b64
from attest.wire.keys import CURVE, from_jwk, to_jwk
from enclave.contract import layout
from enclave.contract.config import Exec
from enclave.contract.messages import RoomMessage
from enclave.contract.rooms import LOOK_AHEAD_BYTES, WORK_FOLDER
from enclave.guest.child import STREAMS, Child
from enclave.guest.console import Kept
from enclave.guest.failures import Failure
from enclave.guest.link import RunnerLink
from enclave.guest.quotes import tee_quote
from enclave.guest.serving import ChildServer


def answer_one_call(child: Child) -> None:
    """Attest, check that the broker vouches for this call, and have `child` run its snippet."""
    with open(layout.CONFIG, "rb") as file:
        config = json.load(file)
    broker, key = from_jwk(config["broker"]["statement_key"]), ec.generate_private_key(CURVE)
    with RunnerLink(timeout=None) as runner:
        asked = json.loads(runner.ask(RoomMessage(kind="ready"))["body"])
        call = {
            "lease": asked["lease"],
            "caller": asked["caller"],
            "room": to_jwk(key.public_key()),
        }
        evidence = json.dumps({**call, "quote": b64(tee_quote(rooms.report_data(**call), runner))})
        order = runner.ask(RoomMessage(kind="evidence", body=evidence))["body"]
        voucher, _, snippet = order.partition(" ")
        try:
            if not call.items() <= statements.verify(rooms.VOUCHER, voucher, broker).items():
                raise ValueError("the voucher is for another call")
        except ValueError:
            return runner.tell(RoomMessage(kind="refused", body="bad-voucher"))
        caller = from_jwk(call["caller"])
        try:
            files = rooms.unseal(rooms.SNIPPET, snippet, caller, key)
        except ValueError:
            return runner.tell(RoomMessage(kind="refused", body="forged-snippet"))
        del order, snippet  # they count towards the room's memory
        result = rooms.seal(rooms.RESULT, _run(child, files, config["exec"]), key, caller)
        return runner.tell(RoomMessage(kind="result", body=result))


def _run(child: Child, files: dict[str, bytes], limits: Exec) -> dict[str, bytes]:
    """The snippet has its own process, so its output is returned even if it crashes or spins."""
    for name, content in files.items():
        path = f"{WORK_FOLDER}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    streams = {name: Kept(limits["output"] + LOOK_AHEAD_BYTES) for name in STREAMS}
    server = ChildServer(child, streams)
    child.start()
    code = server.run(limits["time"])
    if code == -signal.SIGKILL:
        os._exit(128 + signal.SIGKILL)  # only the runner can tell whether a limit did that
    if code == 0 and server.failures:
        code = Failure.exit_code
    ending = json.dumps([code, any(stream.dropped for stream in streams.values())]).encode()
    return {**{name: bytes(stream.start) for name, stream in streams.items()}, "ending": ending}
