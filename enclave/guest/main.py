"""The guest: attests, takes delivery of the secrets, and only then becomes the agent."""

import io
import json
import os
import sys
import time
from typing import Any, NoReturn

from enclave.guest import agent_module, layout
from enclave.guest.agent import run_agent
from enclave.guest.closing import Closing
from enclave.guest.failures import Failure
from enclave.guest.handshake import Attester
from enclave.guest.link import RunnerLink, stop
from enclave.guest.privacy import protect
from enclave.guest.renewal import attest_first, give_back, keep_renewing


def main() -> NoReturn:
    with open(layout.CONFIG, "rb") as file:
        manifest = file.read()
    config = json.loads(manifest)
    agent = config["agent"]
    attester = Attester(config)
    try:
        with RunnerLink() as runner:
            order = runner.await_order()
            ordered = time.monotonic()
            host_args = _host_args(agent, order)
            attester.job = order["job"]
            attest_first(attester, runner)
            _prepare_process(agent)
            sealed_outputs = protect(config, attester.order)
            closing = Closing(attester, manifest, order)
            if sealed_outputs and (limit := config["limits"]["time"]):
                closing.terminate_at(ordered + limit + layout.GRACE_SECONDS)
            runner.ask("starting")
    except Failure as failure:
        give_back(attester)
        stop(failure)
    agent_module.offer(attester, config)
    keep_renewing(attester, closing.termination.pause)
    job_args = attester.order["args"] if attester.order else []
    try:
        run_agent(agent["entry"], [*agent["args"], *job_args, *host_args])
    except BaseException as leaving:
        closing.note_exit(leaving)
        raise


def _host_args(agent: dict[str, Any], order: dict[str, Any]) -> list[str]:
    # The runner checks this too, but the runner belongs to the host.
    if order["args"] and not agent["host_args"]:
        raise Failure("host-args", "The host passed arguments, and the manifest admits none.")
    return [str(word) for word in order["args"]]


def _prepare_process(agent: dict[str, Any]) -> None:
    os.environ.update(agent["env"])
    time.tzset()
    if not agent["host_stdin"]:
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        if sys.modules["_enclave_importer"].UNDER_GRAMINE:
            # There /dev/tty is the host's stdin and stdout. Children inherit this mode.
            os.chmod("/dev/tty", 0o200)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its far end is a pipe, but someone is probably watching.
        sys.stdout.reconfigure(line_buffering=True)
