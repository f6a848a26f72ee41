"""`enclave init`: start a project with a manifest and a small agent."""

import argparse
import importlib.util
import re
import shlex
import shutil
import unicodedata
from pathlib import Path

from attest.base.documents import load_toml
from attest.errors import BadInput
from enclave.builder.packages.requirements import MAX_FILE_BYTES
from enclave.cli.output import show

_MANIFEST = """\
[agent]
name = "{name}"
entry = "agent.py"
# requirements = "requirements.txt"

# The agent reaches nothing that is not listed here.
#
# [[network]]
# host = "api.openai.com"
# why = "the model"
#
# [[secrets]]
# name = "model-key"
# env = "OPENAI_API_KEY"
#
# [[files]]
# path = "/out"
# from = "out"
# mode = "write"

[limits]
time = "10m"

[attestation]
tpm = {tpm}
"""

_AGENT = '''\
"""An ordinary Python program. Replace it with your agent."""

import os

print("Hello from inside the enclave.")
print("The root folder holds only:", *sorted(os.listdir("/")))
'''


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave init`."""
    parser.add_argument("folder", type=Path, metavar="DIR", help="an agent.py in it is kept")


def run(arguments: argparse.Namespace) -> int:
    """Write a manifest, and an agent if the folder has none."""
    folder: Path = arguments.folder
    manifest, agent = folder / "enclave.toml", folder / "agent.py"
    if manifest.exists():
        raise BadInput(f"{manifest} exists already.", "Edit it, or choose another folder.")
    lacking = _lacking_for_tpm()
    text = _MANIFEST.format(name=_agent_name(folder), tpm="false" if lacking else "true")
    if (folder / "requirements.txt").is_file():
        text = text.replace("# requirements", "requirements")
    elif _lists_dependencies(folder / "pyproject.toml"):
        text = text.replace(
            '# requirements = "requirements.txt"', 'requirements = "pyproject.toml"'
        )

    folder.mkdir(parents=True, exist_ok=True)
    for path, content in ((manifest, text), (agent, _AGENT)):
        if not path.exists():
            path.write_text(content, encoding="utf-8")
            show(f"Wrote {path}")
    if lacking:
        show(f"The manifest has tpm = false. To add TPM attestation: {lacking}; set tpm = true.")
    show(f"Next: enclave run {shlex.quote(str(manifest))} --dev")
    return 0


def _lists_dependencies(path: Path) -> bool:
    project = path.is_file() and load_toml(path, MAX_FILE_BYTES, "the project").get("project")
    return isinstance(project, dict) and "dependencies" in project


def _agent_name(folder: Path) -> str:
    plain = unicodedata.normalize("NFKD", folder.resolve().name).encode("ascii", "ignore").decode()
    return "-".join(re.findall("[a-z0-9]+", plain.lower()))[:48].strip("-") or "agent"


def _lacking_for_tpm() -> str:
    if importlib.util.find_spec("tpm2_pytss") is None:
        return (
            "`apt install libtss2-dev pkg-config swtpm swtpm-tools`; install enclave-runner "
            "again with its extra, as enclave-runner[tpm]"
        )
    return "" if shutil.which("swtpm") else "`apt install swtpm swtpm-tools`"
