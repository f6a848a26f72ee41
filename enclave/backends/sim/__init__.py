"""The `sim` backend: the bundle's own Python, directly in the jail."""

from typing import TYPE_CHECKING, Any

from enclave.backends.seam import Backend, Launch, Measurement, Packager, Signing
from enclave.bundle.stage import StagedBundle, launch_command
from enclave.contract import layout
from enclave.jail.spec import Mount

if TYPE_CHECKING:
    from enclave.manifest import Manifest

_REHEARSAL = ("enclave.services.rehearsal.service:Rehearsal",)


class Sim(Backend):
    """Runs any bundle, and needs nothing but the jail."""

    def packager(self, manifest: "Manifest", signing: Signing) -> Packager:
        from enclave.backends.sim.foresight import SimPackager

        return SimPackager()

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        config = bundle.config
        launch = plain_launch(
            bundle,
            measured,
            backend=self.name,
            simulated=True,
            protection="SIMULATED: the jail confines the agent; nothing protects it from the host",
            services=_REHEARSAL if config.is_for_gramine else (),
            advisers=() if config.is_for_gramine or config.agent.backend else _REHEARSAL,
        )
        if not config.is_for_gramine:
            return launch
        from enclave.backends.sim.rehearsal import as_under_gramine

        return as_under_gramine(launch, config)


def plain_launch(bundle: StagedBundle, measured: Measurement, **fields: Any) -> Launch:
    """The launch of the bundle's own Python, with the other `fields` of a `Launch`."""
    argv, env = launch_command()
    of_the_host = {folder.path for folder in bundle.config.files if folder.mode != "measured"}
    return Launch(
        measurement=measured.value,
        enclave=measured.enclave,
        argv=argv,
        env=env,
        cwd=layout.AGENT_FOLDER,
        mounts=[
            Mount(entry, f"/{entry.name}", trusted=True)
            for entry in sorted(bundle.root.iterdir())
            if f"/{entry.name}" not in of_the_host
        ],
        **fields,
    )
