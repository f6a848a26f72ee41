"""The clean room as an agent sees it: what `run_code` takes and returns, and a model's tool."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from enclave.contract import rooms
from enclave.contract.config import Exec

_NOTES = {
    "time-limit": "stopped at the time limit",
    "memory-limit": "stopped at the memory limit",
    "process-limit": "stopped at the limit on processes",
    "crashed": "crashed",
    "withheld": "output withheld, because it held a secret",
}


class CodeResult(NamedTuple):
    """`str()` of it is the text to hand back to a model."""

    outcome: str  # "exited", or a key of _NOTES
    exit_code: int | None = None  # negative after a signal
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    signed: bool = True  # False if the room died, and `outcome` is the host's word

    @property
    def ok(self) -> bool:
        return self.outcome == "exited" and self.exit_code == 0

    def __str__(self) -> str:
        parts = [self.stdout, self.stderr and f"[stderr]\n{self.stderr}"]
        if self.truncated:
            parts.append("[output cut short]")
        if not self.ok:
            parts.append(f"[{_NOTES.get(self.outcome, f'exit code {self.exit_code}')}]")
        return "\n".join(part.rstrip("\n") for part in parts if part) or "[no output]"


def tool_definition(shape: str, limits: Exec) -> dict[str, Any]:
    """`run_code` as a tool, in the shape that a provider's API takes."""
    tool = {
        "name": "run_code",
        "description": (
            "Run a Python script in a fresh sandbox, and return what it prints. It has no network, "
            f"keeps nothing between calls, and stops after {limits['time']:g} seconds."
        ),
    }
    schema = {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The whole script."}},
        "required": ["code"],
        "additionalProperties": False,
    }
    function = {**tool, "parameters": schema, "strict": True}
    shapes: dict[str, dict[str, Any]] = {
        "openai": {"type": "function", "function": function},
        "openai-responses": {"type": "function", **function},
        "anthropic": {**tool, "input_schema": schema},
    }
    if shape not in shapes:
        raise ValueError(f"There is no shape {shape!r}. Choose from: {', '.join(shapes)}.")
    return shapes[shape]


def gathered(code: str, files: Mapping[str, bytes | str]) -> dict[str, bytes]:
    """Check the script and its files, and return them by name."""
    if not isinstance(code, str) or not isinstance(files, Mapping):
        raise TypeError("run_code takes a script as a str, and files as {name: content}.")
    if len(files) > rooms.MAX_FILES:
        raise ValueError(f"A call takes at most {rooms.MAX_FILES} files. Pass an archive.")
    passed = {rooms.SNIPPET_NAME: code.encode(errors="backslashreplace")}
    for name, content in files.items():
        if not isinstance(name, str) or not isinstance(content, str | bytes | bytearray):
            raise TypeError("A file's name is a str, and its content is bytes or a str.")
        plain = name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))
        if not plain or len(name.encode()) > rooms.MAX_NAME_BYTES:
            raise ValueError(
                f"A file's name is a relative path of at most {rooms.MAX_NAME_BYTES} bytes, "
                "like 'data/a.csv'."
            )
        if any(
            f"{a}/".startswith(f"{b}/") for old in passed for a, b in ((old, name), (name, old))
        ):
            raise ValueError(f"A file's name is {rooms.SNIPPET_NAME}, or another file's folder.")
        passed[name.encode().decode()] = (
            content.encode() if isinstance(content, str) else bytes(content)
        )
    if sum(map(len, passed.values())) > rooms.MAX_INPUT_BYTES:
        raise ValueError(f"The script and its files exceed {rooms.MAX_INPUT_BYTES:,} bytes.")
    return passed
