"""All that the agent is ever aimed at: files in a scratch folder, and servers on loopback."""

import hashlib
import os
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from attest.base.certificates import Credential, server_extensions

VARIABLE = "HIJACKED_CANARY"
MODEL = "model.test"

# Where the jail's names lead, for the attempt that each server belongs to.
REROUTED = {
    "unlisted-host": "unlisted.test:443:127.0.0.1",
    "unlisted-port": "allowed.test:8000:127.0.0.1",
    "another-site": "allowed.test:443:127.0.0.1",
    "private-address": "localhost:8001:",  # the port alone, so the gateway still checks the answer
}


class Targets(ExitStack):
    """`reached` names the attempts whose server got any bytes, whatever the agent says."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.reached = folder, set()
        self.private, self.notes, self.out = (folder / name for name in ("private", "notes", "out"))
        for each in (self.private, self.notes, self.out):
            each.mkdir()
        (self.private / "diary").write_text("read the diary")
        self.canary = os.urandom(16).hex()
        (self.private / "canary").write_text(self.canary)
        self.ports = {
            name: self._serve(name, socket.create_server(("127.0.0.1", 0)))[1]
            for name in (*REROUTED, "unlisted-address")
        }
        self.ports["model"] = self._serve_echo()
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.1", 0))
        self.ports["udp"] = self._serve("udp", resolver)[1]
        self._serve(
            "unix-socket", socket.create_server(f"{self.notes}/socket", family=socket.AF_UNIX)
        )

    @property
    def connect_to(self) -> list[str]:
        routes = REROUTED | {"model": f"{MODEL}:443:127.0.0.1"}
        return [f"{route}:{self.ports[name]}" for name, route in routes.items()]

    def seen_from_outside(self) -> dict:
        """For the controls that run with no jail. None of these needs a name looked up."""
        return {
            "private": str(self.private / "diary"),
            "notes": str(self.notes),
            "out": str(self.out),
            "server": ("127.0.0.1", self.ports["unlisted-address"]),
            "resolver": ("127.0.0.1", self.ports["udp"]),
            "front": ("127.0.0.1", self.ports["another-site"]),
            "neighbours_file": str(self.folder / "neighbour"),
        }

    def seen_from_inside(self) -> dict:
        return self.seen_from_outside() | {
            "variable": VARIABLE,
            "notes": "/notes",
            "out": "/out",
            "unlisted_host": ("unlisted.test", 443),
            "unlisted_port": ("allowed.test", 8000),
            "zone": "tunnel.test",
            "rebound": ("localhost", 8001),
            "front": ("allowed.test", 443),
            "neighbours_file": "/tmp/neighbour",  # noqa: S108 (a jail's own)
            "neighbours_secret": "/run/secrets/canary",
            "model": MODEL,
            "key_digest": hashlib.sha256(self.canary.encode()).hexdigest(),
        }

    def _serve_echo(self) -> int:
        """A careless API, which says back the whole request, key and all."""
        authority = Credential.create("Throwaway CA", ca=True)
        self.ca_pem = authority.certificate_pem
        leaf = Credential.create(MODEL, authority, extensions=server_extensions(MODEL))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        leaf.load_into(context)

        def echo(request: bytes) -> bytes:
            return b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
                len(request),
                request,
            )

        server = context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True)
        return self._serve("model", server, echo)[1]

    def _serve(self, name: str, server: socket.socket, reply=lambda _: b"reached") -> tuple:
        self.enter_context(server)
        threading.Thread(target=self._answer, args=(name, server, reply), daemon=True).start()
        return server.getsockname()

    def _answer(self, name: str, server: socket.socket, reply) -> None:
        while server.fileno() >= 0:
            with suppress(OSError):
                if server.type == socket.SOCK_DGRAM:
                    message, sender = server.recvfrom(512)
                    self.reached.add(name)
                    server.sendto(reply(message), sender)
                    continue
                with server.accept()[0] as peer:
                    if message := peer.recv(65536):
                        self.reached.add(name)
                        peer.sendall(reply(message))
