"""The parts of ingress that need no jail."""

import os
import random
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from attest.errors import BadInput, Unavailable
from enclave.config import Listen, NetworkRule
from enclave.guest.service import callers
from enclave.jail.address_plan import AddressBook, NetworkPlan
from enclave.services.ingress.ports import open_ports
from enclave.services.ingress.refusals import read_notice

CONFIG = SimpleNamespace(listen=[Listen(8000)], network=[NetworkRule("a.example", agent="a")])


@pytest.fixture
def held():
    with ExitStack() as held:
        yield held


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("8443:8000", "does not begin with an IP address"),
        ("8000", "does not begin with an IP address"),
        ("my-host:8443:8000", "does not begin with an IP address"),
        ("127.0.0.1:70000:8000", "lacks a port"),
        ("127.0.0.1:0:8000/tcp", "lacks a port"),
        ("127.0.0.1:0:8001", "no \\[\\[listen]] for port 8001"),
        ("systemd:8000", "systemd passed this process no socket"),
    ],
)
def test_a_bad_publish_names_its_fault(held, text, why):
    with pytest.raises(BadInput, match=why):
        open_ports([text], held, [8000])


def test_a_port_in_use_and_a_socket_that_does_not_listen_are_refused(held):
    [first] = open_ports(["localhost:0:8000"], held)
    with pytest.raises(Unavailable, match="Address already in use"):
        open_ports(["{}:{}:8000".format(*first.address)], held)
    with pytest.raises(BadInput, match="not a listening TCP socket"):
        open_ports([(held.enter_context(socket.socket()), 8000)], held)


def test_systemds_sockets_are_chosen_by_name(held):
    code = """if True:
        import os, sys, contextlib
        from enclave.services.ingress.ports import open_ports
        copies = [os.dup2(int(each), 100 + n) for n, each in enumerate(sys.argv[1:])]
        [os.dup2(copy, 3 + n) for n, copy in enumerate(copies)]
        os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="2", LISTEN_FDNAMES="web:admin")
        print(open_ports(["systemd:admin:8000"], contextlib.ExitStack())[0].address[1])
        open_ports(["systemd:8000"], contextlib.ExitStack())
    """
    passed = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
    numbers = [each.fileno() for each in passed]
    command = [sys.executable, "-c", code, *map(str, numbers)]
    done = subprocess.run(command, pass_fds=numbers, capture_output=True, text=True)
    assert int(done.stdout) == passed[1].getsockname()[1]
    assert "systemd passed 2 sockets, not one" in done.stderr


def test_a_closed_connections_address_names_nobody_else_and_is_forgotten_in_time():
    table = callers.Callers()
    first = table.assign(("client:ops", "id"))
    table.release(first)
    later = set()
    for _ in range(callers.REMEMBERED):
        assert table.at(first) == ("client:ops", "id")
        later.add(address := table.assign(None))
        table.release(address)
    assert len(later - {first}) == callers.REMEMBERED
    assert min(int(host.split(".")[1]) for host, _ in later) >= 128
    with pytest.raises(KeyError):
        table.at(first)


def test_a_forged_notice_is_dropped_or_told_in_our_words():
    assert read_notice(CONFIG, b"revoked 8000 client:ops").host == "client:ops"
    assert read_notice(CONFIG, b"wrong-agent 443 a.example").kind == "tls"
    for notice in (b"hello 8000 ", b"slow 9000 ", b"slow 8000 a\nb", b"wrong-agent 443 b.example"):
        assert read_notice(CONFIG, notice) is None
    chance = random.Random(1)
    for _ in range(2000):
        notice = bytearray(b"not-allowed 8000 client:ops")
        notice[chance.randrange(len(notice))] = chance.randrange(256)
        event = read_notice(CONFIG, bytes(notice))
        assert event is None or (event.port == 8000 and event.host.isprintable())


def test_an_agents_name_leads_inside_however_it_is_looked_up():
    plan = NetworkPlan([*CONFIG.network, NetworkRule("b.example")])
    inside = AddressBook(plan).address_for("a.example")
    assert {(inside, 80), (inside, 443)} == plan.routes.keys()
    lines = [line for line in os.fsdecode(plan.files["/etc/hosts"]).splitlines() if "a.ex" in line]
    names = ("a.example", "a.example.")
    assert lines == [f"{form}{inside} {name}" for form in ("", "::ffff:") for name in names]
    assert inside not in {each.address for each in plan.listeners}
