"""`import enclave_agent`: the little that an agent may ask of its guest."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attest.wire import kbs
from enclave.guest.failures import Outage, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.renewal import with_retries

NAME = "enclave_agent"
_TIMEOUT = 20.0


def offer(attester: Attester, config: dict[str, Any]) -> None:
    def token(audience: str) -> str:
        """A fresh JWT for an audience that the policy grants. Blocks while the broker is asked."""
        wish = {"audience": audience}
        reply = with_retries(lambda: attester.ask_as_holder(kbs.TOKEN_PATH, wish, _TIMEOUT))
        return str(reply["token"])

    members: dict[str, object] = {"token": token, "Refused": Refusal, "Unavailable": Outage}
    if config["exec"]:
        from enclave.guest.room.caller import Caller

        members |= Caller(attester, config).offered()
    else:
        members |= dict.fromkeys(("run_code", "code_tool"), _no_room)
    sys.meta_path.append(_LastResort(members))


def _no_room(*_: object, **__: object) -> None:
    raise Outage("no-exec", "This agent has no clean room: add [exec] to its manifest and rebuild.")


class _LastResort:
    """Finds and loads the module, unless anything else has one of that name."""

    def __init__(self, members: dict[str, object]) -> None:
        self._members = members

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != NAME:
            return None
        # A .pth file, or the agent itself, may have added finders since.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                return spec
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._members, __all__=list(self._members))
