from contextlib import closing

from attest.wire.encoding import b64
from enclave.host.simulation import simulation_kit
from enclave.host.tpm.enrolment import endorsement
from enclave.host.tpm.quoting import TpmQuoter
from enclave.testing import extend_pcr
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmFactory
from tests.attest.broker.harness import VALUE, Machine, grant, refused
from tests.attest.tpm.support import END, OFF, ON, SEPARATOR, VARIABLE, event, log_of, sha256


async def test_a_log_that_replays_to_a_real_tpms_pcrs_decides(site, tmp_path):
    await site.broker.allow(grant(secure_boot=True))
    TpmFactory.from_json(simulation_kit(site.folder)["tpm_factory"]).manufacture(tmp_path / "tpm")
    async with SoftwareTpm(tmp_path / "tpm", persist=True) as tpm:
        keys, token = endorsement(tpm.tcti), await site.broker.join_token()
        await Machine(tpm.tcti, keys, None, site.machine.platform).enrol(site.server.url, token)

    async def boot(measured, logged):
        async with SoftwareTpm(tmp_path / "tpm") as tpm:
            for data in (measured, END):
                extend_pcr(tpm.tcti, 7, sha256(data))
            with closing(TpmQuoter(tpm.tcti, keys.ak_handle)) as quoter:
                guest = site.guest(Machine(tpm.tcti, keys, quoter, site.machine.platform))
                await guest.challenge()
                evidence = guest.tpm_evidence()
        if logged:
            log = log_of(event(7, VARIABLE, logged), event(7, SEPARATOR, END))
            evidence["event_log"] = b64(log)
        await guest.submit(guest.evidence(tpm=evidence))
        return await guest.secret()

    assert await boot(ON, ON) == VALUE
    with refused("secure-boot", "is off"):
        await boot(OFF, OFF)
    with refused("event-log-mismatch", "sha256:7"):
        await boot(OFF, ON)
    with refused("secure-boot", "not shown"):
        await boot(ON, None)
