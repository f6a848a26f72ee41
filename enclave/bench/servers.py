"""What the built-in suite talks to: a worker with two TLS servers on loopback."""

import asyncio
import socket
import ssl
import threading
from contextlib import suppress

from attest.base.certificates import Credential, server_extensions
from enclave.bench.processes import answer, requests
from enclave.bench.workloads import EVENT, HOST
from sim.model_api import ModelApi


def _stream(listener: socket.socket, context: ssl.SSLContext) -> None:
    """Send each client as many events as it asks for."""
    while True:
        with suppress(OSError, ValueError), listener.accept()[0] as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with context.wrap_socket(plain, server_side=True) as client:
                for _ in range(int(client.recv(16))):
                    client.sendall(EVENT)


async def _serve() -> None:
    asked = requests()
    authority = Credential.create("Throwaway CA of the benchmark", ca=True)
    leaf = Credential.create("Stream", authority, extensions=server_extensions(HOST))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    leaf.load_into(context)
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_stream, args=(listener, context), daemon=True).start()
    if first := next(asked, None):
        async with ModelApi(first["key"], HOST) as model:
            roots = authority.certificate_pem + model.ca_pem
            answer(model=model.port, stream=listener.getsockname()[1], roots=roots)
            await asyncio.to_thread(list, asked)


if __name__ == "__main__":
    asyncio.run(_serve())
