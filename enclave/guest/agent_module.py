"""`import enclave_agent`: the little that an agent may ask of its supervisor.

`importer.AgentModuleFinder` loads this in whichever of the agent's processes asks for it.
"""

import json
import marshal
from collections.abc import Mapping
from typing import Any

from enclave.contract import layout
from enclave.contract.config import Config, Exec
from enclave.guest.failures import Outage, Refusal


def contents() -> dict[str, object]:
    """What the module holds, which depends on the manifest."""
    with open(layout.CONFIG, "rb") as file:
        config: Config = json.load(file)
    members: dict[str, object] = {"token": token, "Refused": Refusal, "Unavailable": Outage}
    members |= dict.fromkeys(("run_code", "code_tool"), _no_room)
    members["caller"] = _no_listener
    has_state = any(each["sealed"] and each["mode"] == "write" for each in config["files"])
    members["checkpoint"] = checkpoint if has_state else _no_state
    if config["listen"]:
        from enclave.guest.service.api import caller_members

        members |= caller_members(_ask)
    if config["exec"]:
        members |= _room_members(config["exec"])
    return members | {"__all__": list(members)}


def token(audience: str) -> str:
    """A fresh JWT for an audience that the policy grants. Blocks while the broker is asked."""
    return str(_ask("token", f"{audience}"))


def checkpoint() -> int:
    """Block until all that the sealed `write` folders hold would survive a lost machine.

    Returns the checkpoint's number. Raises `Refused` or `Unavailable` if it may not count.
    """
    return int(_ask("checkpoint", None))


def _room_members(limits: Exec) -> dict[str, object]:
    from enclave.guest.room.api import CodeResult, gathered, tool_definition

    def run_code(code: str, files: Mapping[str, bytes | str] | None = None) -> CodeResult:
        """Run a script in a fresh room, with `files` in its working folder. Blocks until it ends.

        Whatever the script does is a result. Raises `Refused` or `Unavailable` if there is no
        room to trust, or if a secret would enter it.
        """
        return CodeResult(*_ask("run_code", gathered(code, files or {})))

    def code_tool(shape: str) -> dict[str, Any]:
        """`run_code` as a tool for "openai", "openai-responses" or "anthropic"."""
        return tool_definition(shape, limits)

    return {"run_code": run_code, "code_tool": code_tool, "CodeResult": CodeResult}


def _ask(name: str, argument: Any) -> Any:
    import _socket

    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(None)
        connection.connect(layout.CALLS_ADDRESS)
        connection.sendall(marshal.dumps((name, argument)))
        connection.shutdown(_socket.SHUT_WR)
        reply = b"".join(iter(lambda: connection.recv(65536), b""))
        result, failure = marshal.loads(reply)  # noqa: S302 (from the supervisor; a cut one fails)
    except (ConnectionError, EOFError):
        raise Outage(
            "no-answer", "The supervisor gave no answer.", "Raise `processes` under [limits]."
        ) from None
    finally:
        connection.close()
    if failure:
        raise (Refusal if failure[0] else Outage)(*failure[1:])
    return result


def _no_room(*_: object, **__: object) -> None:
    raise Outage("no-exec", "This agent has no clean room: add [exec] to its manifest and rebuild.")


def _no_state() -> None:
    raise Outage("no-state", "This agent has no state: give it a sealed `write` folder.")


def _no_listener(*_: object) -> None:
    raise Outage("no-listen", "This agent has no callers: add [[listen]] to its manifest.")
