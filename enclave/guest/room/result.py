"""What a call returns, and the tool that a model is offered."""

from typing import Any, NamedTuple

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
        parts += ["[output cut short]"] * self.truncated
        if not self.ok:
            parts.append(f"[{_NOTES.get(self.outcome, f'exit code {self.exit_code}')}]")
        return "\n".join(part.rstrip("\n") for part in parts if part) or "[no output]"


def tool_definition(shape: str, limits: dict[str, Any]) -> dict[str, Any]:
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
