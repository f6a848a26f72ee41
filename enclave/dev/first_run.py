"""Enrols this machine with its development broker."""

from pathlib import Path

import msgspec

from attest.broker import open_broker, serve
from attest.errors import Problem, Unavailable
from enclave.host.enrolment import adopt_platform, enrol_host
from enclave.host.simulation import simulation_kit
from enclave.host.tpm.binding import load_binding
from sim.tpm.software import find_swtpm


async def enrol_this_machine(state: Path, folder: Path, *, has_platform: bool) -> Problem | None:
    """Enrol, and return why there is no TPM if there is none. Not every bundle needs one."""
    no_tpm = None
    try:
        load_binding()
        find_swtpm()
    except Unavailable as problem:
        no_tpm = problem
        if has_platform:
            return no_tpm

    async with (
        open_broker(folder, own_key=True) as broker,
        serve(broker, ("127.0.0.1", 0)) as server,
    ):
        token = await broker.join_token()
        token = msgspec.structs.replace(token, simulation=simulation_kit(folder))
        if no_tpm is None:
            for interrupted in await broker.hosts():
                await broker.remove_host(interrupted.name)
            try:
                await enrol_host(state, server.url, token, name="this-machine")
                return None
            except Unavailable as problem:
                no_tpm = problem
        adopt_platform(state, token)
    return no_tpm
