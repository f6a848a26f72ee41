"""Runs a user's manifest on a simulated host with a chosen fault, for the real broker to judge."""

import asyncio
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

from attest.base.net.connect_to import ConnectTo
from attest.base.secret_text import secret_from_saved
from attest.broker import Broker, open_broker, serve
from attest.errors import BadInput, Problem
from attest.policy.parse import read_grant
from attest.tpm.structures import PCR_COUNT
from enclave.backends import DEFAULT, get_backend
from enclave.backends.seam import Signing
from enclave.builder.build import Built, build
from enclave.config import BundleConfig
from enclave.dev.first_run import enrol_this_machine
from enclave.events.outputs import notable_differences
from enclave.events.report import Result
from enclave.host.identity import Enrolment
from enclave.host.quotes import Evidence, QuoteSource, Subject
from enclave.host.sgx import SimulatedSgx
from enclave.host.simulation import init_simulated_broker, load_vendor
from enclave.host.tpm.binding import load_binding
from enclave.host.tpm.source import Tpm
from enclave.manifest import load_manifest
from enclave.run.request import RunOptions
from enclave.run.runner import PathLike, Runner
from enclave.testing.owner import Owner, SimulatedResult
from enclave.testing.serving import Served, serving
from sim.sgx.platform import Platform

__all__ = [
    "FAULTS",
    "BuildWarning",
    "Fault",
    "GramineWarning",
    "Served",
    "SimulatedResult",
    "Simulator",
]

Fault = Literal["debug-enclave", "revoked-platform", "outdated-tcb", "changed-pcr"]
FAULTS: tuple[Fault, ...] = get_args(Fault)

_PINNED_PCR, _VALUE_AT_BOOT = 7, "00" * 32


class BuildWarning(UserWarning):
    """What `enclave build` would have warned of."""


class GramineWarning(UserWarning):
    """The agent made a call on `sim` that fails or differs under Gramine."""


class Simulator:
    """Each run has its own copy of the broker and a freshly started TPM, so no fault lingers."""

    def __init__(self, folder: Path, *, root: Path, backend: str = DEFAULT) -> None:
        """Keep state in `folder`, and find relative paths under `root`."""
        self._home, self._root, self.backend = folder, root, backend
        self._broker = folder / "broker"
        self._identity = init_simulated_broker(self._broker)
        self._no_tpm: Problem | None = None

    def run(
        self,
        manifest: PathLike = "enclave.toml",
        *,
        backend: str | None = None,
        fault: Fault | None = None,
        grant: Mapping[str, object] | None = None,
        mounts: Mapping[str, PathLike] | None = None,
        connect_to: Sequence[str] = (),
        waive: Sequence[str] = (),
        **options: Unpack[RunOptions],
    ) -> SimulatedResult:
        """Build, attest and run. `grant` holds keys of a policy's [[grant]]."""
        if fault not in (None, *FAULTS):
            raise BadInput(f"There is no fault {fault!r}.", f"Choose from: {', '.join(FAULTS)}.")
        job_args = options.pop("job_args", ())
        if isinstance(job_args, str):
            raise BadInput("`job_args` is one string.", "Give a list of words.")
        backend = backend or self.backend
        if get_backend(backend).in_vm:
            raise BadInput(
                "The fixture simulates an SGX host, and boots no VM.",
                'Use `sim`, which runs the same jail, or Runner(dev=True, backend="vm").',
            )
        get_backend(backend).require(simulated_broker=True)
        parsed = load_manifest(self._root / manifest)
        chosen = {os.path.normpath(at): self._root / each for at, each in (mounts or {}).items()}
        secrets = options.pop("secrets", {})
        reroutings = [ConnectTo.parse(text) for text in connect_to]  # for the relay too
        signing = Signing(default_key=self._home / "signing-key.pem")
        # Before the build, which leaves out whatever has been sealed.
        owner = Owner(parsed, self._home, self._root, chosen, options.pop("inputs", {}))

        async def whole_run(scratch: Path) -> tuple[Result, Built]:
            bundle = scratch / "test.bundle"
            built = await build(
                parsed, bundle, broker=self._identity, backend=backend, signing=signing
            )
            await self._enrol(built.config, fault)
            async with (
                open_broker(self._broker, scratch=True, own_key=True) as broker,
                serve(broker, ("127.0.0.1", 0), connect_to=reroutings) as server,
            ):
                await _allow(broker, built, secrets, grant or {})
                await self._reissue_collateral(broker, fault)
                if built.config.sealed or job_args:
                    job = await broker.create_job(
                        parsed.agent.name,
                        measurement=built.measurement,
                        args=job_args,
                        inputs=owner.inputs,
                        outputs=owner.recipients,
                    )
                    options.update({"job": job.id, "receipt": True})
                async with Runner(
                    brokers=[server.url],
                    backend=backend,
                    connect_to=connect_to,
                    waive=waive,
                    advise=True,
                    home=self._home,
                    quote_sources=_FAULTY_SOURCES.get(fault, {}),
                ) as runner:
                    return await runner.run(bundle, mounts=owner.mounts, **options), built

        # In a thread, so that it also works in a test that has an event loop of its own.
        with (
            tempfile.TemporaryDirectory(dir=self._home) as scratch,
            ThreadPoolExecutor(1) as thread,
        ):
            loop = asyncio.new_event_loop()
            task = loop.create_task(whole_run(Path(scratch)))
            try:
                result, built = thread.submit(loop.run_until_complete, task).result()
            finally:  # after Ctrl-C or a test's time limit, the agent is still running
                loop.call_soon_threadsafe(task.cancel)
                thread.shutdown()
                loop.close()
        for warning in built.warnings:
            warnings.warn(warning, BuildWarning, stacklevel=2)
        for each in notable_differences(result.report):
            warnings.warn(str(each), GramineWarning, stacklevel=2)
        return owner.open(result, self._identity)

    def serve(
        self, manifest: PathLike = "enclave.toml", **options: Any
    ) -> AbstractContextManager[Served]:
        """Run a service for the length of a `with` block. It takes the options of `run`."""
        config = load_manifest(self._root / manifest).config(self._identity)
        return serving(config, self._broker, lambda own: self.run(manifest, **own, **options))

    async def _enrol(self, config: BundleConfig, fault: Fault | None) -> None:
        if fault == "changed-pcr" and not config.tpm:
            raise BadInput(
                "The manifest sets tpm = false, so no PCR is checked.", "Set it to true."
            )
        if Enrolment(self._home, self._identity).load() is None:
            self._no_tpm = await enrol_this_machine(self._home, self._broker, has_platform=False)
        if config.tpm and self._no_tpm:
            raise self._no_tpm

    async def _reissue_collateral(self, broker: Broker, fault: Fault | None) -> None:
        vendor, record = load_vendor(self._broker), Enrolment(self._home, self._identity).load()
        if fault == "outdated-tcb":
            worse = vendor.collateral(evaluation=2, tcb_status="OutOfDate")
        elif fault == "revoked-platform" and record and record.platform:
            worse = vendor.collateral(evaluation=2, revoked=[Platform.from_json(record.platform)])
        else:
            return
        await broker.import_collateral(worse.to_json())


class _DebugEnclave(SimulatedSgx):
    async def quote(self, report_data: bytes, subject: Subject) -> Evidence:
        platform, mrenclave = await self.open(), bytes.fromhex(subject.measurement)
        return {"quote": platform.quote(mrenclave=mrenclave, report_data=report_data, debug=True)}


class _ChangedPcr(Tpm):
    async def _start_software_tpm(self) -> str:
        tcti = await super()._start_software_tpm()
        await asyncio.to_thread(extend_pcr, tcti, _PINNED_PCR, os.urandom(32))
        return tcti


# The other faults are in the vendor's collateral, and need no change to the host.
_FAULTY_SOURCES: dict[Fault | None, Mapping[str, type[QuoteSource]]] = {
    "debug-enclave": {"sgx": _DebugEnclave},
    "changed-pcr": {"tpm": _ChangedPcr},
}


def extend_pcr(tcti: str, index: int, digest: bytes) -> None:
    """Extend a SHA-256 PCR, as a change to the machine would. Only a reboot undoes it."""
    if not 0 <= index < PCR_COUNT or len(digest) != 32:
        raise BadInput(f"Extending takes a PCR from 0 to {PCR_COUNT - 1} and a 32-byte digest.")
    load_binding()  # says what to install if it is missing
    from tpm2_pytss import ESAPI, ESYS_TR, TPM2_ALG, TPML_DIGEST_VALUES, TPMT_HA, TPMU_HA

    value = TPMT_HA(hashAlg=TPM2_ALG.SHA256, digest=TPMU_HA(sha256=digest))
    with ESAPI(tcti) as tpm:
        tpm.pcr_extend(ESYS_TR(index), TPML_DIGEST_VALUES([value]))


async def _allow(
    broker: Broker, built: Built, secrets: Mapping[str, bytes | str], keys: Mapping[str, object]
) -> None:
    config = built.config
    names = [secret.name for secret in config.secrets]
    if secrets.keys() != set(names):
        raise BadInput(
            f"The manifest's secrets are: {', '.join(names) or 'none'}.",
            "Give a value for just those, with secrets={NAME: VALUE}.",
        )
    for name, value in secrets.items():
        saved = secret_from_saved(os.fsencode(value), f"The secret {name!r}")
        await broker.set_secret(config.agent.name, name, saved)
    usual = {
        **config.grant_table(built.measurement),
        "tcb_grace": 0,  # so that a lowered rating refuses at once
        **({"pcrs": {str(_PINNED_PCR): _VALUE_AT_BOOT}} if config.tpm else {}),
    }
    await broker.allow(read_grant({**usual, **keys}))
