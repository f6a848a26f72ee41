"""The bundle's own Python, directly in the jail."""

from enclave.backends import Launch
from enclave.bundle.stage import StagedBundle, launch_command
from enclave.guest import layout
from enclave.jail.spec import Mount


def launch(bundle: StagedBundle) -> Launch:
    argv, env = launch_command(bundle)
    of_the_host = {folder.path for folder in bundle.config.files if folder.mode != "measured"}
    return Launch(
        backend="sim",
        simulated=True,
        protection="SIMULATED: the jail confines the agent; nothing protects it from the host",
        measurement=bundle.measurement,
        argv=argv,
        env=env,
        cwd=layout.AGENT_FOLDER,
        mounts=[
            Mount(entry, f"/{entry.name}", trusted=True)
            for entry in sorted(bundle.root.iterdir())
            if f"/{entry.name}" not in of_the_host
        ],
    )
