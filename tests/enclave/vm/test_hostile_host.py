"""The runner inside, against a host that sends what ours never would."""

import asyncio
import hashlib
import io
import socket
from contextlib import asynccontextmanager

import pytest

import enclave
from attest.errors import BadInput, Refused
from enclave.bundle.index import FILE, FOLDER, Entry, encode_index
from enclave.bundle.stage import stage
from enclave.carrier import messages
from enclave.carrier.frames import HEADER, Carrier
from enclave.carrier.prelude import MAGIC, sized
from enclave.vm import main
from enclave.vm.port import first_host
from enclave.vm.receiving import receive_files
from tests.agents import write_agent
from tests.enclave.vm.processes import rented_vms

ORDER = {
    "type": "Order",
    "args": [],
    "job": None,
    "may_close_late": False,
    "receipt": False,
    "patience": 0.0,
    "vek": b"",
}


def entry(path, content=b""):
    return Entry(path, FILE, len(content), hashlib.sha256(content).hexdigest())


def test_the_digest_is_fixed_before_the_index_is_parsed(tmp_path):
    class Refusing:
        def fix_bundle(self, digest):
            raise Refused("bundle-not-measured", f"Not {digest.hex()}.")

    host, vm = socket.socketpair()
    with host, vm:
        host.sendall(MAGIC + sized(b"not an index"))
        host.shutdown(socket.SHUT_WR)
        main.serve(vm.fileno(), tmp_path, Refusing)
        failed = messages.decode(host.recv(999)[HEADER.size + 4 :], messages.News)
    assert failed.cause == f"Not {hashlib.sha256(b'not an index').hexdigest()}."
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("entries", "sent", "why"),
    [
        ([entry("/a", b"good")], b"evil", "not what the bundle's index says"),
        ([entry("/../a")], b"", "not a plain path"),
        ([entry("/a"), entry("/a/b")], b"", "both a file and a folder"),
        ([entry("/a"), entry("/a")], b"", "twice"),
        ([entry("/dev/tpm0")], b"", "the jail provides"),
        ([Entry("/a", "4755")], b"", "unknown mode"),
        ([Entry("/a", FILE, -1)], b"", "larger than"),
    ],
)
def test_only_the_files_that_the_fixed_index_names_are_taken(tmp_path, entries, sent, why):
    with pytest.raises(BadInput, match=why):
        receive_files(encode_index(entries), io.BytesIO(sent), tmp_path / "copy")


@pytest.mark.parametrize(
    "change",
    [
        {"waive": ["memory"]},
        {"backend": "sim"},
        {"connect_to": ["::127.0.0.1:1"]},
        {"env": {"LD_PRELOAD": "/in/a.so"}},
        {"job": "../a"},
        {"patience": float("nan")},
        {"vek": bytes(2**15)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_order_is_closed(change):
    assert messages.decode(messages.encode(ORDER), messages.Command).job is None
    with pytest.raises(ValueError, match="malformed"):
        messages.decode(messages.encode(ORDER | change), messages.Command)


def test_a_port_scan_does_not_use_up_a_rented_vm():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
        with (
            socket.create_connection(listener.getsockname()) as browser,
            socket.create_connection(listener.getsockname()) as host,
        ):
            browser.sendall(b"GET / HTTP/1.1\r\nHost: vm\r\n\r\n")
            host.sendall(MAGIC)
            with socket.socket(fileno=first_host(listener)) as taken:
                assert (taken.getpeername(), taken.recv(99)) == (host.getsockname(), MAGIC)


@asynccontextmanager
async def ready_vm(bundle):
    """Yield the host's end of the carrier, once the VM waits for its order."""
    async with enclave.Runner(dev=True, backend="vm") as runner:
        with stage(bundle) as staged:
            await runner._owner.prepare(staged.config)  # which enrols this host
            entries = sorted(staged.measured()[0], key=lambda each: each.path)
            files = [staged.read(each.path) for each in entries if each.mode != FOLDER]
    with rented_vms() as vms, socket.create_connection(vms.listening) as connection:
        prelude = b"".join([MAGIC, sized(encode_index(entries)), *files])
        await asyncio.to_thread(connection.sendall, prelude)
        with Carrier(connection.fileno(), lambda *_: None, is_host=True) as carrier:
            assert isinstance(await news(carrier), messages.Ready)
            yield carrier


def news(carrier):
    return messages.receive(carrier.control, messages.News, messages.MAX_REPORT_BYTES)


@pytest.mark.slow
async def test_the_vm_itself_refuses_arguments_and_a_second_order(tmp_path):
    manifest = write_agent(tmp_path / "agent", agent={"host_args": False})
    bundle = (await enclave.build(manifest, tmp_path / "bundle", dev=True)).path
    async with ready_vm(bundle) as carrier:
        await messages.send(carrier.control, ORDER | {"args": [b"print(1)"]})
        assert "admits no arguments" in (await news(carrier)).cause
    async with ready_vm(bundle) as carrier:
        await carrier.control.write(sized(messages.encode(ORDER)) * 2)
        await carrier.lost.wait()
        assert carrier.loss == "it hung up"
