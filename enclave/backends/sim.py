"""The bundle's own Python, directly in the jail."""

from enclave.backends import Launch
from enclave.bundle.stage import StagedBundle, launch_command
from enclave.contract import layout
from enclave.jail.spec import Mount


def launch(bundle: StagedBundle) -> Launch:
    argv, env = launch_command()
    enclave = None
    if bundle.config.gramine:  # one bundle has one measurement, whatever runs it
        from enclave.backends.gramine.staged import staged_enclave

        enclave, _ = staged_enclave(bundle, bundle.config.gramine)
    of_the_host = {folder.path for folder in bundle.config.files if folder.mode != "measured"}
    return Launch(
        backend="sim",
        simulated=True,
        protection="SIMULATED: the jail confines the agent; nothing protects it from the host",
        measurement=enclave.mrenclave if enclave else bundle.digest,
        enclave=enclave,
        argv=argv,
        env=env,
        cwd=layout.AGENT_FOLDER,
        mounts=[
            Mount(entry, f"/{entry.name}", trusted=True)
            for entry in sorted(bundle.root.iterdir())
            if f"/{entry.name}" not in of_the_host
        ],
    )
