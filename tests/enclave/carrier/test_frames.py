"""The multiplexer, against its own kind and against a peer that writes frames by hand."""

import asyncio
import random
import socket
from contextlib import contextmanager

import pytest

from enclave.carrier import frames
from enclave.carrier.frames import CLOSE, CREDIT, DATA, END, OPEN, WINDOW, Carrier
from enclave.carrier.pumps import join, tcp_pair
from enclave.services.gateway.tunnel import reset


def frame(kind, number, payload=b""):
    return frames.HEADER.pack(kind, len(payload), number) + payload


@contextmanager
def host_with_raw_peer(on_open=None):
    ours, peer = socket.socketpair()
    peer.setblocking(False)
    opened = asyncio.Queue()
    accept = on_open or (lambda stream, _: opened.put_nowait(stream))
    with ours, peer, Carrier(ours.fileno(), accept, is_host=True) as carrier:
        yield carrier, peer, opened


@contextmanager
def both_ends():
    with (
        host_with_raw_peer() as (host, peer, opened),
        Carrier(peer.fileno(), None, is_host=False) as vm,
    ):
        yield host, vm, opened


async def send(peer, data):
    await asyncio.get_running_loop().sock_sendall(peer, data)


async def test_a_stream_that_is_not_read_holds_up_itself_and_no_other():
    with both_ends() as (_, vm, opened):
        stalled, other = vm.open(b""), vm.open(b"")
        data = random.Random(1).randbytes(4 * WINDOW)
        writing = asyncio.create_task(stalled.write(data))
        unread, read = await opened.get(), await opened.get()
        _, received = await asyncio.gather(other.write(data), read.read(len(data)))
        assert (received == data, unread.unread, writing.done()) == (True, WINDOW, False)
        assert await unread.read(len(data)) == data
        await writing


async def test_a_stream_that_is_closed_without_its_end_gives_its_bytes_and_then_an_error():
    with both_ends() as (_, vm, opened):
        for ends in (True, False):
            with vm.open(b"") as stream:
                await stream.write(b"last")
                if ends:
                    stream.end()
        whole, cut = await opened.get(), await opened.get()
        assert (await whole.read(9), await cut.read(4)) == (b"last", b"last")
        with pytest.raises(ConnectionResetError):
            await cut.read(1)
        with pytest.raises(BrokenPipeError):
            await cut.write(b"late")


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "not a frame"),
        (frame(OPEN, 1), "out of turn"),
        (frame(OPEN, 2) * 2, "out of turn"),
        (frame(DATA, 2, b"x"), "never opened"),
        (frame(DATA, 1, b"x"), "never opened"),
        (frame(DATA, 0, bytes(frames.MAX_PAYLOAD)) * 5, "beyond its stream's window"),
        (frame(END, 0) + frame(DATA, 0, b"x"), "or end"),
        (frame(DATA, 0), "malformed"),
        (frame(CREDIT, 0, b"\0\0\0\1"), "more than a stream's window"),
        (frame(CREDIT, 0, b"\1"), "malformed"),
        (frame(CLOSE, 0) + frame(END, 0), "follows its stream's close"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_frame_that_breaks_the_format_ends_the_carrier(sent, why):
    with host_with_raw_peer() as (carrier, peer, _):
        sending = asyncio.create_task(send(peer, sent))
        await carrier.lost.wait()
        sending.cancel()
        assert why in carrier.loss


async def test_streams_beyond_the_limit_are_closed_until_one_is_given_up(monkeypatch):
    monkeypatch.setattr(frames, "MAX_STREAMS", 2)
    with both_ends() as (host, vm, opened):
        *_, surplus = (vm.open(b"") for _ in range(3))
        await surplus.closed.wait()
        assert opened.qsize() == 2
        opened.get_nowait().close()
        await vm.open(b"").write(b"taken")
        opened.get_nowait()
        assert (await (await opened.get()).read(5), host.loss) == (b"taken", "")


async def test_a_peer_that_asks_and_never_reads_cannot_fill_our_memory(monkeypatch):
    monkeypatch.setattr(frames, "MAX_BACKLOG", 1000)
    with host_with_raw_peer(lambda stream, _: stream.close()) as (carrier, peer, _):
        await send(peer, b"".join(frame(OPEN, 2 * n) for n in range(1, 5000)))
        await carrier.lost.wait()
        assert "does not read" in carrier.loss


async def test_random_frames_end_the_carrier_and_raise_nothing():
    raised = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))
    for seed in range(200):
        chance = random.Random(seed)
        sent = b"".join(
            frame(chance.randint(1, 5), chance.randrange(5), chance.randbytes(chance.randrange(6)))
            for _ in range(20)
        )
        with host_with_raw_peer() as (carrier, peer, _):
            await send(peer, frame(OPEN, 2) + sent)
            peer.close()
            await carrier.lost.wait()
    assert raised == []


@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_joined_connection_keeps_its_half_close_and_its_reset(is_reset):
    loop = asyncio.get_running_loop()
    with both_ends() as (_, vm, opened):
        (client, near), (far, server) = tcp_pair(), tcp_pair()
        joined = [asyncio.create_task(join(near, vm.open(b"")))]
        joined.append(asyncio.create_task(join(far, await opened.get())))
        with client, server:
            await send(client, b"ask")
            client.shutdown(socket.SHUT_WR)
            assert [await loop.sock_recv(server, 9) for _ in range(2)] == [b"ask", b""]
            await send(server, b"answer")
            assert await loop.sock_recv(client, 9) == b"answer"
            if is_reset:
                reset(server)
                with pytest.raises(ConnectionResetError):
                    await loop.sock_recv(client, 9)
            else:
                server.close()
                assert await loop.sock_recv(client, 9) == b""
            await asyncio.gather(*joined)
