"""The `sim` backend: the bundle's own Python, directly in the jail."""

from enclave.backends.seam import Backend, Launch, Measurement
from enclave.bundle.stage import StagedBundle, launch_command
from enclave.contract import layout
from enclave.jail.spec import Mount


class Sim(Backend):
    """Runs any bundle, and needs nothing but the jail."""

    def launch(self, bundle: StagedBundle, measured: Measurement) -> Launch:
        argv, env = launch_command()
        of_the_host = {folder.path for folder in bundle.config.files if folder.mode != "measured"}
        return Launch(
            backend=self.name,
            simulated=True,
            protection="SIMULATED: the jail confines the agent; nothing protects it from the host",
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
        )
