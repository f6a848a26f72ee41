"""In a confidential VM, the broker certifies the key that the runner holds, and no other."""

import json

import pytest

from attest.evidence.runner import RunnerClaims
from attest.wire.certification import key_digest
from attest.wire.keys import to_jwk
from tests.attest.broker.attestation.cloud import VmGuest, on
from tests.attest.broker.harness import refused
from tests.attest.services.support import SERVICE, Holder, enclave, serving
from tests.vms import KINDS

pytestmark = pytest.mark.slow


@on(KINDS)
async def test_in_a_vm_only_the_runners_key_is_certified(cloud, tee, capsys):
    vm = cloud.boot(tee)
    await cloud.allow(vm, **SERVICE)
    runner = Holder(guest := VmGuest(cloud.site, vm))
    await guest.attest()
    with refused("key-not-bound"):  # the runner has named no key
        await runner.certify()

    vm.runner = RunnerClaims(service_key=key_digest(to_jwk(runner.key.public_key())))
    await guest.attest()
    with refused("key-not-bound"):  # one that a hijacked agent made
        await Holder(guest).certify()
    await runner.certify()

    key, digest = next(iter(vm.boot.items()))
    async with serving(runner.got.root, runner.credential) as server:
        command = ["verify", "service", server.url, "--broker", cloud.site.folder / "identity.json"]
        code, said = await enclave(capsys, *command, "--boot", f"{key}={digest}")
        assert code == 0
        assert f"SIMULATED {tee}" in said
        assert "a hijacked agent cannot read it" in said
        code, said = await enclave(capsys, *command, "--boot", f"{key}={'1' * len(digest)}")
        assert (code, f"The service's {key} is {digest}" in said) == (1, True)

        # The image is what names the code, so a measurement counts only with the whole of it.
        command += ["--measurement", guest.lease["measurement"], "--json"]
        whole = [f"--boot={key}={digest}" for key, digest in vm.boot.items()]
        for boot in ([], whole[1:], whole[:-1]):
            code, said = await enclave(capsys, *command, *boot)
            assert (code, json.loads(said)["code"]) == (1, "image-not-named")
        assert (await enclave(capsys, *command, *whole))[0] == 0
