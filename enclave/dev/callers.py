"""The files and the curl command with which a developer calls a service of a simulated broker."""

import shlex
from pathlib import Path
from typing import NamedTuple

from attest.base.documents import MAX_DURATION
from attest.base.files import write_whole
from attest.base.net.hosts import as_address, authority
from enclave.base.home import make_private
from enclave.config import BundleConfig, Listen


class CallerFiles(NamedTuple):
    """The services' root, and a file for each client that a manifest allows."""

    ca: Path
    clients: dict[str, Path]  # by name

    def client_for(self, listen: Listen) -> Path | None:
        """The file of the first client that this port allows."""
        return next((self.clients[name] for name in _clients(listen)), None)

    def curl(self, listen: Listen, address: tuple[str, int]) -> str | None:
        """A command that calls this port, published at `address`, unless only agents may."""
        if not ((client := self.client_for(listen)) or listen.public):
            return None
        host, port = reachable(address)
        words = ["curl", "--cacert", str(self.ca)]
        if client:
            words += ["--cert", str(client).replace(":", r"\:")]  # or a password would follow
        named = authority(host if host in listen.names else listen.names[0], port)
        if host not in listen.names:
            words += ["--connect-to", f"{named}:{authority(host, port)}"]
        return shlex.join([*words, f"https://{named}/"])


async def caller_files(broker_folder: Path, config: BundleConfig) -> CallerFiles:
    """Write those that are missing. They lie in the broker's folder, and so go when it does."""
    folder = make_private(broker_folder / "callers")
    names = dict.fromkeys(name for listen in config.listen for name in _clients(listen))
    files = CallerFiles(folder / "ca.crt", {name: folder / f"{name}.pem" for name in names})
    if not all(path.exists() for path in (files.ca, *files.clients.values())):
        from attest.broker import open_broker  # slow to import

        async with open_broker(broker_folder, scratch=True, own_key=True) as broker:
            write_whole(files.ca, (await broker.services_root()).encode())
            for name, path in files.clients.items():
                if not path.exists():
                    made = await broker.add_client(name, MAX_DURATION)
                    write_whole(path, made.pem.encode(), 0o600)
    return files


def reachable(address: tuple[str, int]) -> tuple[str, int]:
    """Where this machine reaches a socket that is bound at `address`."""
    bound = as_address(address[0])
    if bound and bound.is_unspecified:
        return "127.0.0.1" if bound.version == 4 else "::1", address[1]
    return address


def _clients(listen: Listen) -> list[str]:
    return [each.removeprefix("client:") for each in listen.allow if each.startswith("client:")]
