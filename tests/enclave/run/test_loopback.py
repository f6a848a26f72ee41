"""An agent's TCP connections to itself. Under Gramine the supervisor keeps them; `sim` is Linux."""

import pytest

from tests.enclave.run.test_conformance import backend, bundle, echo_port, owner, printed, run
from tests.enclave.run.test_sharing import PRELUDE

__all__ = ["backend", "bundle", "echo_port", "owner", "run"]
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

SOCKETS = """
import struct, time
from socket import *
def bound(address, *options, family=AF_INET):
    made = socket(family)
    for level, option in options:
        made.setsockopt(level, option, 1)
    made.bind(address)
    return made
def pair():
    with create_server(('127.0.0.1', 0)) as listener:
        return create_connection(listener.getsockname()), listener.accept()[0]
def fill(writer):
    writer.setblocking(False)
    size = 0
    for pause in range(3):  # Linux's buffers grow for a moment
        time.sleep(0.03)
        try:
            while True:
                size += writer.send(bytes(65536))
        except BlockingIOError:
            pass
    return size
def drain(reader, size):
    while size:
        size -= len(reader.recv(size))
"""

PROGRAMS = {
    "names, errors and options": (
        """
listener = bound(('0.0.0.0', 8000), (SOL_SOCKET, SO_REUSEADDR))
print(listener.getsockname(), error_of(create_connection, ('127.0.0.1', 8000)))
print(error_of(listener.accept), error_of(listener.bind, ('', 8001)), listener.listen())
print(error_of(bound, ('127.0.0.1', 8000), (SOL_SOCKET, SO_REUSEADDR)))
print(error_of(listener.getpeername), error_of(listener.recv, 1))
client = bound(('127.0.0.9', 9000))
client.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1), client.connect(('127.0.0.5', 8000))
server, peer = listener.accept()
print(peer, server.getpeername(), server.getsockname(), client.getpeername())
print(error_of(client.connect, ('127.0.0.5', 8000)), error_of(client.listen))
again = socket(fileno=os.dup(server.fileno()))
print(again.family.name, again.type.name, again.proto, os.get_inheritable(server.fileno()))
server.setsockopt(IPPROTO_TCP, TCP_KEEPIDLE, 9)
print(*(each.getsockopt(IPPROTO_TCP, TCP_NODELAY) for each in (client, server)))
print(*(each.getsockopt(SOL_SOCKET, SO_ACCEPTCONN) for each in (listener, server)))
waiting = create_connection(('localhost', 8000))
print(waiting.getsockname()[0], listener.close(), error_of(waiting.recv, 1))
bound(('', 8002)).close(), bound(('', 8002))
""",
        [
            "('0.0.0.0', 8000) ECONNREFUSED",
            "EINVAL EINVAL None",
            "EADDRINUSE",
            "ENOTCONN ENOTCONN",
            "('127.0.0.9', 9000) ('127.0.0.9', 9000) ('127.0.0.5', 8000) ('127.0.0.5', 8000)",
            "EISCONN EINVAL",
            "AF_INET SOCK_STREAM 6 False",
            "1 0",
            "1 0",
            "127.0.0.1 None ECONNRESET",
        ],
    ),
    "IPv6 and both wildcards": (
        """
both = create_server(('::', 8000), family=AF_INET6, dualstack_ipv6=True)
for host in '127.0.0.1', '::1', '0.0.0.0':
    client = create_connection((host, 8000))
    print(both.accept()[1][0], client.getpeername()[0])
print(error_of(bound, ('0.0.0.0', 8000)))
six = create_server(('::', 8001), family=AF_INET6)
print(error_of(create_connection, ('127.0.0.1', 8001)), bound(('0.0.0.0', 8001)).getsockname())
""",
        [
            *("::ffff:127.0.0.1 127.0.0.1", "::1 ::1", "::ffff:127.0.0.1 127.0.0.1"),
            *("EADDRINUSE", "ECONNREFUSED ('0.0.0.0', 8001)"),
        ],
    ),
    "an allowed host is still reached, from a bound socket": (
        """
client = bound(('0.0.0.0', 0))
client.connect(('echo.example', 7)), client.sendall(b'out'), client.shutdown(SHUT_WR)
print(client.recv(9), client.getsockname()[0][:4])
""",
        ["b'out' 127."],
    ),
    "a reply that is aborted does not read as whole": (
        """
for is_on in 1, 0:
    client, server = pair()
    server.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack('2i', 1, 0))
    server.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack('2i', is_on, 0))
    server.sendall(b'half'), server.close()
    print(client.recv(9), error_of(lambda: client.recv(9) or None))
""",
        ["b'half' ECONNRESET", "b'half' None"],
    ),
    "no look-up of localhost needs a resolver": (
        """
for family in AF_UNSPEC, AF_INET, AF_INET6:
    print(*(each[4][0] for each in getaddrinfo('localhost', 1, family, SOCK_STREAM)))
""",
        ["127.0.0.1", "127.0.0.1", "::ffff:127.0.0.1"],
    ),
    "half-close, peeking and time-outs": (
        """
client, server = pair()
server.setsockopt(SOL_SOCKET, SO_RCVTIMEO, struct.pack('2q', 0, 20_000))
print(error_of(server.recv, 1))
client.sendall(b'question'), client.shutdown(SHUT_WR)
print(server.recv(1, MSG_PEEK), server.recv(99), server.recv(1), error_of(client.send, b'x'))
server.sendall(b'answer'), server.close()
print(client.makefile().read())
client, server = pair()
fill(client), client.setblocking(True)
client.setsockopt(SOL_SOCKET, SO_SNDTIMEO, struct.pack('2q', 0, 20_000))
print(error_of(client.sendall, bytes(50 << 20)))
client.settimeout(0.05)
try:
    client.sendall(bytes(50 << 20))
except TimeoutError as error:
    print(error)
listener = create_server(('', 0))
threading.Timer(0.05, listener.shutdown, [SHUT_RDWR]).start()
print(error_of(listener.accept))
""",
        ["EAGAIN", "b'q' b'question' b'' EPIPE", "answer", "EAGAIN", "timed out", "EINVAL"],
    ),
    "a full connection is not writable until its reader catches up": (
        """
import selectors
for kind in selectors.SelectSelector, selectors.PollSelector, selectors.EpollSelector:
    (client, server), selector = pair(), kind()
    selector.register(client, selectors.EVENT_READ | selectors.EVENT_WRITE)
    ready = lambda seconds: [events for _, events in selector.select(seconds)]
    print(ready(0), end=' ')
    size = fill(client)
    print(ready(0), ready(0.05), server.send(b'x'), ready(5), client.recv(1), end=' ')
    (later := threading.Timer(0.05, drain, [server, size])).start()
    print(ready(None)), later.join()
""",
        ["[2] [] [] 1 [1] b'x' [2]"] * 3,
    ),
    "edges": (
        """
listener, client, epoll = create_server(('', 8000)), socket(), select.epoll()
epoll.register(client, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
ready = lambda seconds: [events & 5 for _, events in epoll.poll(seconds)]
client.connect(('127.0.0.1', 8000))
server = listener.accept()[0]
print(ready(5), ready(0))
size = fill(client)
ready(0)
print(ready(0.05)), threading.Timer(0.05, drain, [server, size]).start()
print(ready(5))
for _ in range(2):
    server.send(b'x')
    while not any(each & 1 for each in ready(5)):
        pass
    print(client.recv(9), error_of(client.recv, 9))
""",
        ["[4] []", "[]", "[4]", *["b'x' EAGAIN"] * 2],
    ),
    "workers share a listener, and a child takes a connection": (
        """
import sys
listener = bound(('', 8000))
serve = '''import socket, sys
listener = socket.socket(fileno=int(sys.argv[1])); listener.listen(); print(flush=True)
listener.accept()[0].sendall(sys.argv[2].encode())'''
for name in 'ab':
    words = [sys.executable, '-S', '-c', serve, str(listener.fileno()), name]
    subprocess.Popen(words, pass_fds=[listener.fileno()], stdout=-1).stdout.readline()
print(sorted(create_connection(('127.0.0.1', 8000)).makefile().read() for _ in 'ab'))
client, server = pair()
server.send(b'1'), child(lambda: server.sendall(b'2')), server.send(b'3'), server.close()
print(client.makefile().read())
sharers = [create_server(('', 8001), reuse_port=True) for _ in 'ab']
clients = [create_connection(('127.0.0.1', 8001)) for _ in range(30)]
print(len(select.select(sharers, [], [], 5)[0]))
""",
        ["['a', 'b']", "123", "2"],
    ),
    "asyncio streams, with a reader that is slower than its writer": (
        """
import asyncio, hashlib
data = os.urandom(1 << 20) * 8
async def digest(reader, writer):
    await asyncio.sleep(0.1)
    writer.write(hashlib.sha256(await reader.read()).digest()), writer.close()
async def ask():
    reader, writer = await asyncio.open_connection('localhost', 8000)
    writer.write(data), await writer.drain(), writer.write_eof()
    return await reader.read() == hashlib.sha256(data).digest()
async def main():
    async with await asyncio.start_server(digest, None, 8000):
        print(await asyncio.gather(ask(), ask(), ask()))
asyncio.run(main())
""",
        ["[True, True, True]"],
    ),
}


@pytest.mark.parametrize(("code", "expected"), PROGRAMS.values(), ids=PROGRAMS)
async def test_it_is_as_on_linux(run, code, expected):
    assert printed(await run(PRELUDE + SOCKETS + code)) == expected
