"""Joins this host to a broker: proves that an attestation key lives in a genuine TPM."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

from attest.broker.joining import Enrolled, JoinToken, enrol
from attest.errors import BadInput
from attest.files import locked_folder
from attest.net.proxy import Proxy
from enclave.home import make_private
from enclave.host import Enrolment, HostRecord
from enclave.tpm import HARDWARE_TCTI
from enclave.tpm.enrolment import activate, endorsement
from sim.sgx.platform import Platform
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmFactory


async def enrol_host(
    home: Path,
    url: str,
    token: JoinToken,
    *,
    name: str,
    tcti: str | None = None,
    ppid: str | None = None,
    proxy: Proxy | None = None,
) -> Enrolled:
    """Without `tcti`, use the machine's TPM or, for a simulated broker, make a software one."""
    enrolment = Enrolment(home, token.identity)
    platform = _platform(token)
    make_private(home)
    async with AsyncExitStack() as stack:
        if token.simulation and tcti is None:
            factory = TpmFactory.from_json(token.simulation["tpm_factory"])
            await asyncio.to_thread(factory.manufacture, enrolment.tpm_state)
            software = SoftwareTpm(enrolment.tpm_state, persist=True)
            address = (await stack.enter_async_context(software)).tcti
        else:
            address = tcti = tcti or HARDWARE_TCTI

        keys = await asyncio.to_thread(endorsement, address)
        enrolled = await enrol(
            url,
            token,
            ek_public=keys.ek_public,
            ek_certificate=keys.ek_certificate,
            ek_chain=keys.ek_chain,
            ak_public=keys.ak_public,
            ppid=Platform.from_json(platform).ppid if platform else ppid,
            name=name,
            activate=partial(activate, address, keys),
            proxy=proxy,
        )
    record = HostRecord(name=enrolled.host, platform=platform, ak_handle=keys.ak_handle, tcti=tcti)
    enrolment.save(record)
    return enrolled


@contextmanager
def taking_turns(home: Path, token: JoinToken) -> Iterator[HostRecord | None]:
    """Wait for other enrolments of this host with the same broker, and yield what they left."""
    enrolment = Enrolment(make_private(home), token.identity)
    with locked_folder(make_private(enrolment.folder)):
        yield enrolment.load()


def adopt_platform(home: Path, token: JoinToken) -> None:
    """For a host with no TPM: keep the simulated platform. The broker has nothing to record."""
    platform = _platform(token)
    if platform is None:
        raise BadInput(
            "A host without a TPM has nothing to enrol with a hardware broker.",
            "Run bundles whose manifest sets tpm = false; their SGX quote is all that is checked.",
        )
    enrolment = Enrolment(home, token.identity)
    make_private(home)
    if enrolment.load() is None:
        enrolment.save(HostRecord(name="", platform=platform))


def _platform(token: JoinToken) -> str | None:
    if not token.identity.simulated:
        return None
    if not token.simulation or not {"platform", "tpm_factory"} <= token.simulation.keys():
        raise BadInput(
            "The join token is for a simulated broker, but holds no simulated platform.",
            "Make another with `enclave broker join-token`.",
        )
    return token.simulation["platform"]
