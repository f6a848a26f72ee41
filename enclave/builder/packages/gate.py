"""Keeps uv from running a package's build code itself.

Without build isolation, uv calls a backend as `python -c SCRIPT`, in the package's folder. The
Python that it is given here only sends that request to the builder. The builder never runs the
script, parts of which the package wrote: it builds the wheel in the jail, and answers in its place.
"""

import ast
import json
import os
import re
import select
import shlex
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from attest.base.files import opened
from attest.errors import BadInput, Unavailable

Build = Callable[[Path], Path]  # from a package's folder to its wheel

_STAND_IN = """
import json, os, socket, sys
path, *words = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as builder:
    builder.connect(f"/proc/self/fd/{os.open(os.path.dirname(path), os.O_PATH)}/socket")
    builder.sendall(json.dumps([os.getcwd(), words]).encode() + b"\\n")
    answer = builder.recv(1)
if answer != b"Q":
    sys.exit(answer != b"B")
sys.executable = path
exec(words[-1])
"""
_QUERY, _BUILT = b"Q", b"B"
# A path in uv's script: a string, or bytes inside a call that decodes them.
_PATH = r'(?:__import__\("os"\)\.fsdecode\()?(b?"(?:[^"\\]|\\.)*")'
_OUTPUT = re.compile(rf"(?m)^wheel_filename = backend\.build_(?:wheel|editable)\({_PATH}")
_RESULT = re.compile(rf"(?m)^with open\({_PATH}")


class Gate(ExitStack):
    """Serves one run of uv, which must be given `python`. `folder` is new, empty and private."""

    def __init__(self, folder: Path, real_python: str, build: Build) -> None:
        super().__init__()
        self.python, self._build, self._has_answered = folder / "python", build, False
        command = shlex.join([real_python, "-I", "-B", "-c", _STAND_IN, str(self.python)])
        self.python.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        self.python.chmod(0o700)
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        with opened(folder, os.O_PATH) as descriptor:  # a socket's own path may be too long
            self._listener.bind(f"/proc/self/fd/{descriptor}/socket")
        self._listener.listen()

    def serve(self, seconds: float) -> None:
        """Answer one request, if it comes in time."""
        if select.select([self._listener], [], [], seconds)[0]:
            with self._listener.accept()[0] as caller, caller.makefile("rb") as stream:
                folder, words = json.loads(stream.readline())
                caller.sendall(self._answer(Path(folder), words))

    def _answer(self, folder: Path, words: list[str]) -> bytes:
        is_first, self._has_answered = not self._has_answered, True
        if is_first and words[0] == "-I":  # uv asks what Python this is, before it has any package
            return _QUERY
        outputs, results = _OUTPUT.findall(words[-1]), _RESULT.findall(words[-1])
        is_for_metadata = "prepare_metadata_for_build" in words[-1]
        # uv's own script makes one request. A second could choose where the wheel is written.
        if len(outputs) + is_for_metadata > 1 or len(results) > 1:
            raise BadInput(
                f"The [build-system] in {folder} holds code.", "Do not use this package."
            )
        if not results or not (outputs or is_for_metadata):
            raise Unavailable(
                "This release of uv calls build backends in a way that the builder does not know.",
                "Upgrade enclave-runner, or install an earlier uv beside it.",
            )
        name = ""  # to a request for metadata alone, which makes uv ask for the wheel
        if outputs:
            wheel = self._build(folder)
            shutil.copyfile(wheel, _path(outputs[0]) / wheel.name)
            name = wheel.name
        _path(results[0]).write_text(name, encoding="utf-8")
        return _BUILT


def _path(literal: str) -> Path:
    return Path(os.fsdecode(ast.literal_eval(literal)))
