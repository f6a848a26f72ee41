"""Agents for end-to-end tests."""

import textwrap
from pathlib import Path

import tomli_w

# One bundle serves many tests: it runs the code that the host passes as its argument.
PROBE = "import sys\nexec(compile(sys.argv.pop(1), 'probe', 'exec'))\n"


def write_agent(folder: Path, code=PROBE, *, agent=None, files_in_folder=None, **sections) -> Path:
    """Write an agent and its manifest, and return the manifest's path."""
    for name, content in {"agent.py": textwrap.dedent(code), **(files_in_folder or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    head = {"name": "probe", "entry": "agent.py", "host_args": True, **(agent or {})}
    manifest = folder / "enclave.toml"
    manifest.write_text(tomli_w.dumps({"agent": head, **sections}))
    return manifest


def probe(code):
    """The arguments that make `PROBE` run `code`."""
    return [textwrap.dedent(code)]
