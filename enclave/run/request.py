"""What a caller can ask of one run."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO, TypedDict

import msgspec

from attest.errors import BadInput
from enclave.config import BundleConfig
from enclave.control.live import LiveRun
from enclave.run.report import Step

MAX_ARGUMENT_BYTES = 128 * 1024


class RunOptions(TypedDict, total=False):
    args: Sequence[str]  # if the manifest sets host_args
    secrets: Mapping[str, bytes | str]  # for `dev` alone
    stdin: bytes | BinaryIO  # if the manifest sets host_stdin
    stdout: BinaryIO | None  # None captures it in the result
    stderr: BinaryIO | None
    audit: BinaryIO | None  # takes the run's events, as OCSF JSON lines
    stop: asyncio.Event  # once set, the agent gets SIGTERM, and SIGKILL after a grace period
    on_step: Callable[[Step], None] | None
    on_launch: Callable[[LiveRun], None] | None  # is given the run, before its agent starts


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """`RunOptions`, with the defaults filled in."""

    args: Sequence[str] = ()
    secrets: Mapping[str, bytes | str] = {}
    stdin: bytes | BinaryIO = b""
    stdout: BinaryIO | None = None
    stderr: BinaryIO | None = None
    audit: BinaryIO | None = None
    stop: asyncio.Event = msgspec.field(default_factory=asyncio.Event)
    on_step: Callable[[Step], None] | None = None
    on_launch: Callable[[LiveRun], None] | None = None

    def __repr__(self) -> str:
        return f"Request(args={self.args!r}, secrets={list(self.secrets)})"

    def check(self, config: BundleConfig) -> None:
        if isinstance(self.args, str):
            raise BadInput("`args` is one string.", "Give a list of words.")
        if self.args and not config.agent.host_args:
            raise BadInput(
                "The manifest admits no arguments from the host.",
                "Put them in `args` under [agent], or set `host_args = true`, and rebuild.",
            )
        if sum(len(os.fsencode(word)) + 1 for word in self.args) > MAX_ARGUMENT_BYTES:
            raise BadInput(
                f"The arguments are longer than {MAX_ARGUMENT_BYTES:,} bytes.",
                "Pass large input through a `read` folder.",
            )
