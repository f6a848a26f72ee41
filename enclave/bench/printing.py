"""An agent that does nothing but print, with its console masked or raw."""

import os
from contextlib import ExitStack
from pathlib import Path

import tomli_w

from enclave.bench.lab import Lab
from enclave.bench.program import Job
from enclave.bench.subject import Subject
from enclave.manifest import load_manifest

_AGENT = """\
import os, sys
print(os.environ["MODEL_KEY"])
line = "INFO step %d: asked the model about ticket 4711, and it answered with a tool call"
writes, lines = map(int, sys.argv[1:])
rest = "".join("\\n" + line % number for number in range(1, lines))
for number in range(writes):
    print(line % number + rest)
"""


class Printer:
    """A broker and a host of its own, which last as long as `held`."""

    def __init__(
        self, folder: Path, console: str, held: ExitStack, quick: bool, preface: str = ""
    ) -> None:
        """`preface` is code that the agent runs first."""
        agent = {"name": "printer", "entry": "agent.py", "host_args": True, "console": console}
        manifest = {"agent": agent, "secrets": [{"name": "model-key", "env": "MODEL_KEY"}]}
        folder.mkdir()
        (folder / "enclave.toml").write_text(tomli_w.dumps(manifest))
        (folder / "agent.py").write_text(preface + _AGENT)
        secrets = {"model-key": b"sk-" + os.urandom(24).hex().encode()}
        # The benchmark hides a secret that reaches it, and gives no name.
        shown = b"[secret]\n" if console == "raw" else b"[secret model-key]\n"
        self._lab = Lab(Subject(load_manifest(folder), secrets, expect=shown), None, held)
        self._quick = quick

    def line_microseconds(self) -> float:
        return self._each(100_000, lines=1)

    def block_microseconds(self) -> float:
        return self._each(4000, lines=800)

    def _each(self, writes: int, lines: int) -> float:
        """The CPU time of the runner, the guest and the agent. If quick, start-up is counted."""

        def seconds(count: int) -> float:
            return self._lab.run("sim", Job([str(count), str(lines)])).cpu_seconds

        if self._quick:
            return seconds(writes // 10) * 1e7 / writes
        return (seconds(writes) - seconds(0)) * 1e6 / writes
