"""Finds what the manifest's `entry` names, among the files of a bundle."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from attest.base.documents import did_you_mean
from attest.errors import BadInput
from enclave.builder.ignore import IGNORE_NAME
from enclave.builder.python import Interpreter
from enclave.bundle.index import FOLDER
from enclave.bundle.layers import Layer
from enclave.contract import layout
from enclave.manifest import Manifest

_SCRIPTS = os.path.dirname(layout.PYTHON)


def resolve_entry(
    manifest: Manifest, python: Interpreter, layers: Iterable[Layer], left_out: Mapping[str, str]
) -> tuple[str, list[str]]:
    """Return the entry as the guest takes it, and any warning. A module wins over a script."""
    entry = manifest.agent.entry
    summaries = [layer.summary for layer in layers]
    paths = {each.path for summary in summaries for each in summary.entries if each.mode != FOLDER}
    if entry.endswith(".py"):
        if os.path.normpath(f"{layout.AGENT_FOLDER}/{entry}") not in paths:
            steps = filter(left_out.get, map(str, [Path(entry), *Path(entry).parents]))
            why = [f"Left out {step}: {left_out[step]}." for step in steps]
            raise BadInput(
                " ".join([f"The entry {entry} is not in the bundle.", *why]),
                f"Check `entry` in {manifest.path}, and {IGNORE_NAME}.",
            )
        return entry, []

    module, _, function = entry.partition(":")
    stem = module.replace(".", "/")
    folders = (
        layout.AGENT_FOLDER,
        layout.PROJECT_PACKAGES,
        python.site_packages,
        python.guest_stdlib,
    )
    endings = ".py", "/__init__.py" if function else "/__main__.py"
    if any(f"{folder}/{stem}{end}" in paths for folder in folders for end in endings):
        return entry, []
    scripts = [name for summary in summaries for name in summary.python_scripts]
    if entry in scripts:
        return f"{_SCRIPTS}/{entry}", []
    if not all(part.isidentifier() for part in module.split(".")):
        raise BadInput(
            f"No package in the bundle has a console script named {entry}.",
            did_you_mean(
                entry,
                scripts,
                "A project's own scripts are installed only if it has a [build-system]. "
                'Otherwise write entry = "module:function".',
            ),
        )
    # Only a warning: a .pth file or PYTHONPATH may yet supply it.
    return entry, [
        f"The entry module {module} is neither in the agent's folder nor among its packages."
    ]
