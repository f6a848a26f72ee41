"""What `enclave run --publish` tells its user."""

from collections.abc import Callable
from pathlib import Path

from attest.base.net.hosts import authority
from enclave.base.home import state_folder
from enclave.bundle.stage import stage
from enclave.dev.callers import CallerFiles, caller_files
from enclave.dev.home import DevelopmentHome
from enclave.services.ingress.ports import Published


async def announcer(
    bundle: Path, say: Callable[[str], None], *, dev: bool
) -> Callable[[list[Published]], None]:
    """A run's `on_published`. With `dev`, it also gives a command that calls each port."""
    files: CallerFiles | None = None
    if dev:
        home = DevelopmentHome(state_folder())
        with stage(bundle) as staged:
            config = staged.config
        if config.listen and config.broker == home.identity():  # or else the run says what is wrong
            files = await caller_files(home.broker, config)

    def announce(published: list[Published]) -> None:
        for each in published:
            say(f"enclave: port {each.port} is published at {authority(*each.address)}")
            if files:
                listen = next(port for port in config.listen if port.port == each.port)
                if command := files.curl(listen, each.address):
                    say(f"enclave: call it with\n  {command}")

    return announce
