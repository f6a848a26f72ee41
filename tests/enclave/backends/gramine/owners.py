"""What builds, allows and runs the conformance suite's bundles on each backend."""

import os
import re
from contextlib import ExitStack, asynccontextmanager

import enclave
from attest.sgx import ANY_TCB
from enclave.backends.gramine.checks import require_sgx
from enclave.bundle.read import hash_bundle
from enclave.manifest.exposure import exposures
from tests.deployment import Deployment
from tests.enclave.vm.processes import rented_vms

UNBOOTED_VM = "vm-unbooted"  # the runner inside, as an ordinary process

# Read on import, before tests/conftest.py clears such variables. "intel", or a PCCS's URL.
COLLATERAL_SOURCE = os.environ.get("ENCLAVE_TEST_COLLATERAL", "intel")


class DevelopmentOwner:
    def __init__(self, runner, gramine):
        self.attestation = {}
        self._runner, self._gramine, self._secrets = runner, gramine, {}

    async def publish(self, manifest, bundle, secrets):
        self._secrets[bundle] = secrets
        return (await enclave.build(manifest, bundle, dev=True, gramine=self._gramine)).path

    def run(self, bundle, **options):
        return self._runner.run(bundle, secrets=self._secrets[bundle], **options)


class HardwareDeployment(Deployment):
    def as_owner(self, *words, **options):
        return super().as_owner(*(word for word in words if word != "--simulated"), **options)


class HardwareOwner:
    """A broker that trusts Intel's root alone. The suite tests SGX, not the host's TPM or TCB."""

    def __init__(self, runner, deployment):
        self.attestation = {"tpm": False}
        self._runner, self._deployment, self._advisories = runner, deployment, set()

    async def publish(self, manifest, bundle, secrets):
        as_owner = self._deployment.as_owner
        identity = self._deployment.broker / "identity.json"
        await enclave.build(manifest, bundle, broker=identity, gramine=True)
        for name, value in secrets.items():
            text = value.decode() if isinstance(value, bytes) else value
            as_owner("broker", "secret", "set", f"probe/{name}", "--raw", stdin=text)
        self._allow(bundle)
        return bundle

    async def run(self, bundle, **options):
        """A grant names each advisory, and only a first refusal tells us this platform's."""
        result = await self._runner.run(bundle, **options)
        if result.report.code != "tcb-advisory":
            return result
        self._advisories.update(re.findall(r"INTEL-[A-Z]+-\d+", result.report.reason))
        self._allow(bundle)
        return await self._runner.run(bundle, **options)

    def _allow(self, bundle):
        options = [f"--waive={each.name}" for each in exposures(hash_bundle(bundle).config)]
        options += [f"--advisory={advisory}" for advisory in self._advisories]
        self._deployment.as_owner("broker", "allow", bundle, "--tcb", ",".join(ANY_TCB), *options)


@asynccontextmanager
async def hardware_owner(folder, collateral_source, **runner_options):
    deployment = HardwareDeployment(folder)
    deployment.as_owner("broker", "collateral", "source", collateral_source)
    with deployment.serving() as url:
        async with enclave.Runner(brokers=[url], **runner_options) as runner:
            yield HardwareOwner(runner, deployment)


@asynccontextmanager
async def owner_for(backend, folder, connect_to):
    options = {"backend": backend, "connect_to": connect_to}
    if backend == "gramine-sgx":
        require_sgx()
        async with hardware_owner(folder, COLLATERAL_SOURCE, **options) as owner:
            yield owner
        return
    with ExitStack() as stack:
        if backend == UNBOOTED_VM:
            options |= {"backend": "vm", "vm": stack.enter_context(rented_vms()).options}
        elif backend == "vm":
            options["vm"] = enclave.VmOptions(cpus=1)  # a second one costs more than it saves here
        async with enclave.Runner(dev=True, **options) as runner:
            yield DevelopmentOwner(runner, gramine=backend == "gramine-direct")
