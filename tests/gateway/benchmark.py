"""The gateway beside tinyproxy and a direct connection: `python -m tests.gateway.benchmark`.

Client, server and each proxy are separate processes on loopback, measured in interleaved rounds.
Every connection opens with a real ClientHello for an allowed name, which the gateway checks.
"""

import asyncio
import multiprocessing
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from enclave.config import NetworkRule
from tests.gateway.support import gateway_for, openssl_hello

HOST = "api.example.com"
HELLO = openssl_hello(HOST)
ROUNDS, CONNECTS, MEBIBYTES = 21, 200, 128


def serve(listener):
    """Echo the hello, and then send a download if one more byte asks for it."""
    block = bytes(1 << 20)
    while True:
        with listener.accept()[0] as client, suppress(ConnectionError):
            client.sendall(client.recv(len(HELLO), socket.MSG_WAITALL))
            for _ in range(MEBIBYTES if client.recv(1) else 0):
                client.sendall(block)


def run_gateway(port, report):
    async def forever():
        rule = NetworkRule(HOST, port, private=True)  # as any server on loopback needs
        async with gateway_for(rule, answers={HOST: ["127.0.0.1"]}) as jail:
            report.send(jail.address(port))
            await asyncio.Event().wait()

    asyncio.run(forever())


def start(stack, target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    stack.callback(process.kill)


def start_tinyproxy(stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "tinyproxy.conf"
    config.write_text(f"Listen 127.0.0.1\nPort {address[1]}\nTimeout 60\nLogLevel Critical\n")
    stack.callback(subprocess.Popen(["tinyproxy", "-d", "-c", config]).kill)
    for _ in range(500):
        with suppress(ConnectionRefusedError), socket.create_connection(address):
            return address
        time.sleep(0.01)
    sys.exit("tinyproxy did not start.")


def connect(address, request):
    client = socket.socket()
    client.connect(address)
    reply = b""
    if request:
        client.sendall(request)
        while not reply.endswith(b"\r\n\r\n"):
            reply += client.recv(4096) or sys.exit("tinyproxy hung up.")
    client.sendall(HELLO)
    assert client.recv(len(HELLO), socket.MSG_WAITALL) == HELLO
    return client


def connect_ms(route):
    began = time.perf_counter()
    with connect(*route):
        return (time.perf_counter() - began) * 1000


def mebibytes_per_second(route):
    buffer, left = bytearray(1 << 20), MEBIBYTES << 20
    with connect(*route) as client:
        began = time.perf_counter()
        client.sendall(b"!")
        while left:
            left -= client.recv_into(buffer) or sys.exit("The download was cut short.")
        return MEBIBYTES / (time.perf_counter() - began)


def main():
    if not shutil.which("tinyproxy"):
        sys.exit("This needs tinyproxy: apt-get install tinyproxy-bin")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = listener.getsockname()[1]
        start(stack, serve, listener)
        ours, theirs = multiprocessing.Pipe()
        start(stack, run_gateway, port, theirs)
        request = f"CONNECT 127.0.0.1:{port} HTTP/1.0\r\n\r\n".encode()
        routes = {
            "direct": (("127.0.0.1", port), b""),
            "tinyproxy": (start_tinyproxy(stack), request),
            "gateway": (ours.recv(), b""),
        }
        times, speeds = ({name: [] for name in routes} for _ in range(2))
        for _ in range(ROUNDS):
            for name, route in routes.items():
                times[name].append(statistics.median(connect_ms(route) for _ in range(CONNECTS)))
                speeds[name].append(mebibytes_per_second(route))
    for title, figures in [("Connect and echo, ms", times), ("MiB/s", speeds)]:
        medians = (f"{name} {statistics.median(each):.4g}" for name, each in figures.items())
        ratios = [a / b for a, b in zip(figures["gateway"], figures["tinyproxy"], strict=True)]
        print(f"{title}: {', '.join(medians)}")
        print(
            f"  gateway / tinyproxy: {statistics.median(ratios):.2f}"
            f" ({min(ratios):.2f} to {max(ratios):.2f} over {ROUNDS} rounds)"
        )


if __name__ == "__main__":
    main()
