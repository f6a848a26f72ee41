"""The room's side of a call. It has no route to the broker: the caller carries its quote there."""

import json
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import rooms, statements
from attest.wire.encoding import b64
from attest.wire.keys import CURVE, from_jwk, to_jwk
from enclave.contract import layout
from enclave.contract.rooms import LOOK_AHEAD_BYTES
from enclave.guest.child import Child
from enclave.guest.quotes import sgx_quote
from enclave.guest.room.line import Line
from enclave.guest.room.worker import run_snippet


def keep(child: Child) -> None:
    with open(layout.CONFIG, "rb") as file:
        config = json.load(file)
    broker, key = from_jwk(config["broker"]["statement_key"]), ec.generate_private_key(CURVE)
    with Line(layout.RUNNER_ADDRESS) as runner:
        wish = json.loads(runner.exchange("ready"))
        call = {"lease": wish["lease"], "caller": wish["caller"], "room": to_jwk(key.public_key())}
        quote = sgx_quote(rooms.report_data(**call), runner)
        order = runner.exchange("evidence", json.dumps({**call, "quote": b64(quote)}))
        voucher, _, snippet = order.partition(" ")
        if not _vouches_for(call, voucher, broker):
            runner.tell("refused", body="bad-voucher")
            return
        caller = from_jwk(call["caller"])
        try:
            files = rooms.unseal(rooms.SNIPPET, snippet, caller, key)
        except ValueError:
            runner.tell("refused", body="forged-snippet")
            return
        del order, snippet  # they count towards the room's memory
        seconds, cap = config["exec"]["time"], config["exec"]["output"] + LOOK_AHEAD_BYTES
        code, streams = run_snippet(child, files, seconds, cap)
        truncated = any(stream.truncated for stream in streams.values())
        result = {name: bytes(stream.data) for name, stream in streams.items()}
        result["ending"] = json.dumps([code, truncated]).encode()
        runner.tell("result", body=rooms.seal(rooms.RESULT, result, key, caller))


def _vouches_for(call: dict[str, Any], voucher: str, broker: ec.EllipticCurvePublicKey) -> bool:
    try:
        return call.items() <= statements.verify(rooms.VOUCHER, voucher, broker).items()
    except ValueError:
        return False
