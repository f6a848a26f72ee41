"""The client for a rented VM, against dnsmasq in network namespaces of their own."""

import subprocess
import sys
from random import Random

import pytest

from enclave.vm.dhcp import Lease, read_reply

pytestmark = pytest.mark.slow

# The client's namespace is the outer one. With a process namespace, dnsmasq ends with the script.
SCRIPT = """
ip link add eth0 type veth peer name server
unshare --net sh -ec '
    touch ready; until ip link set server up 2>/dev/null; do sleep 0.1; done
    ip address add 10.9.0.1/24 dev server
    exec dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --dhcp-leasefile=leases \
        --dhcp-range=10.9.0.4,10.9.0.4,infinite' &
until [ -e ready ]; do sleep 0.1; done
ip link set server netns $!
"$0" -c 'from enclave.vm.dhcp import configure; print(configure())'
ip -4 route
"""


def test_the_card_gets_its_address_and_route(tmp_path):
    alone = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"
    done = subprocess.run(
        [*alone.split(), "sh", "-ec", SCRIPT, sys.executable],
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert [line.split()[:3] for line in done.stdout.splitlines()] == [
        ["10.9.0.4"],
        ["default", "via", "10.9.0.1"],
        ["10.9.0.0/24", "dev", "eth0"],
    ], done.stderr
    assert " 10.9.0.4 " in (tmp_path / "leases").read_text()


def test_no_reply_crashes_the_client_or_answers_another_exchange():
    reply = (b"\2\1\6\0ours" + bytes(8) + b"ADDR").ljust(236, b"\0") + bytes([99, 130, 83, 99])
    reply += b"\x35\1\5\0\1\4MASK\3\x08GATEMORE\x36\4SERV\xff"
    assert read_reply(reply, b"ours", b"\5") == Lease(b"ADDR", b"MASK", b"GATE", b"SERV")
    assert read_reply(reply, b"else", b"\5") is read_reply(reply, b"ours", b"\2") is None
    random = Random(1)
    for _ in range(2000):
        changed = bytearray(reply[: random.randrange(230, len(reply) + 1)])
        changed[-random.randrange(1, 30)] = random.randrange(256)
        lease = read_reply(bytes(changed), b"ours", b"\5")
        assert lease is None or {len(part) for part in lease} == {4}
