"""The parts that decide without I/O: the plan, look-ups, address checks and --connect-to."""

import random

import pytest

from attest.base.net.connect_to import ConnectTo
from attest.base.net.public import is_public
from attest.errors import BadInput
from enclave.config import NetworkRule
from enclave.jail.address_plan import BROKER, MAX_WILDCARD_NAMES, RESOLVER, AddressBook, NetworkPlan
from enclave.jail.spec import Listen
from enclave.services.gateway.dns import OK, parse_query
from tests.enclave.services.gateway.support import query

NOT_PUBLIC = [
    *["0.0.0.0", "10.1.2.3", "100.100.100.200", "127.0.0.1", "127.255.0.9", "168.63.129.16"],
    *["169.254.169.254", "172.16.0.1", "172.31.255.255", "192.0.0.192", "192.168.1.1"],
    *["198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"],
]


def ipv6_forms(address):
    a, b, c, d = map(int, address.split("."))
    return [f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{a:x}{b:02x}:{c:x}{d:02x}::1"]


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_a_private_address_is_private_in_every_wrapping(address):
    forms = [address, f"::{address}", f"64:ff9b:1::{address}", *ipv6_forms(address)]
    assert not any(map(is_public, forms))


@pytest.mark.parametrize(
    "address",
    [
        "::",
        "::1",
        "fe80::1",
        "fe80::1%eth0",
        "fd00:ec2::254",
        "ff02::1",
        "2001::7",
        "",
        "a.example",
    ],
)
def test_other_answers_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["1.1.1.1", "172.32.0.1", "100.128.0.1", "223.255.255.1"])
def test_a_public_address_is_public_in_every_wrapping(address):
    assert all(map(is_public, [address, "2606:4700::1", *ipv6_forms(address)]))


def test_no_rules_allow_nothing():
    plan = NetworkPlan([])
    assert plan.listeners == [RESOLVER, BROKER]
    assert not plan.knows("example.com")
    assert plan.rule_for("localhost", 443) is None


def test_a_wildcard_covers_names_below_its_domain_and_no_others():
    plan = NetworkPlan([NetworkRule("*.example.com")])
    assert all(plan.rule_for(name, 443) for name in ["a.example.com", "a.b.example.com"])
    for name in ["example.com", "badexample.com", "a.example.com.evil.example"]:
        assert not plan.knows(name)
        assert not plan.rule_for(name, 443)
    assert not plan.rule_for("a.example.com", 80)


def test_the_most_specific_rule_decides():
    wide, narrow, exact = rules = [
        NetworkRule("*.example.com", private=True),
        NetworkRule("*.eu.example.com"),
        NetworkRule("db.eu.example.com", private=True),
    ]
    plan = NetworkPlan(rules)
    names = ["us.example.com", "a.eu.example.com", "db.eu.example.com"]
    assert [plan.rule_for(name, 443) for name in names] == [wide, narrow, exact]


def test_each_name_has_its_own_address_and_an_address_stands_for_itself():
    rules = [("b.example", 1), ("a.example", 1), ("a.example", 2), ("10.0.0.7", 1), ("fd00::7", 1)]
    plan = NetworkPlan([NetworkRule(*rule) for rule in rules])
    assert plan.files["/etc/hosts"].splitlines()[2:] == [
        b"127.77.0.1 a.example",
        b"127.77.0.2 b.example",
        b"::ffff:127.0.0.1 localhost",
    ]
    book = AddressBook(plan)
    assert [(book.host_at(at.address, at.port), at.port) for at in plan.listeners[2:]] == rules


def test_localhost_and_its_address_can_both_be_allowed():
    plan = NetworkPlan([NetworkRule("localhost", 1), NetworkRule("127.0.0.1", 2)])
    assert plan.listeners[2:] == [Listen("127.0.0.1", 1), Listen("127.0.0.1", 2)]
    book = AddressBook(plan)
    assert [book.host_at("127.0.0.1", port) for port in (1, 2)] == ["localhost", "127.0.0.1"]


def test_the_address_book_is_bounded_and_never_reuses_an_address():
    plan = NetworkPlan([NetworkRule("*.example.com"), NetworkRule("a.example")])
    book = AddressBook(plan)
    given = [book.address_for(f"n{n}.example.com") for n in range(MAX_WILDCARD_NAMES)]
    assert len({*given, *plan.stand_ins.values()}) == MAX_WILDCARD_NAMES + len(plan.stand_ins)
    assert book.address_for("more.example.com") is None
    assert book.address_for("n0.example.com") == given[0]


@pytest.mark.parametrize(
    "labels",
    [[b"a\0", b"example"], [b"[a]", b"example"], [b"a.b", b"example"], [b"\xff\n", b"example"], []],
)
def test_a_query_for_something_that_is_no_host_name_is_marked_and_escaped(labels):
    parsed = parse_query(query(labels))
    assert not parsed.is_host_name
    assert parsed.name.isascii()
    assert parsed.name.isprintable()


def test_any_datagram_gives_a_query_or_nothing():
    generator, parsed_some = random.Random(2), 0
    for _ in range(5000):
        packet = bytearray(query("api.example.com"))
        for _ in range(generator.randint(0, 3)):
            packet[generator.randrange(len(packet))] = generator.randrange(256)
        if parsed := parse_query(bytes(packet[: generator.randint(0, 60)])):
            parsed_some += 1
            assert parsed.name.isprintable()
            assert parsed.reply(OK, "127.77.0.1")[12:].startswith(parsed.question)
    assert 0 < parsed_some < 5000


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("API.example.com.:443:127.0.0.1:8443", ("api.example.com", 443, "127.0.0.1", 8443)),
        ("[fd00:0::7]:1:[::1]:2", ("fd00::7", 1, "::1", 2)),
        ("*.example.com::localhost:", ("*.example.com", None, "localhost", None)),
        (":443::8443", (None, 443, None, 8443)),
    ],
)
def test_connect_to_reads_as_in_curl(text, fields):
    assert ConnectTo.parse(text) == ConnectTo(*fields)


@pytest.mark.parametrize("text", ["", "a:1:b", "a:1:::1:2", "a:0:b:1", "a:1:b:70000", "a b:1:c:2"])
def test_a_bad_connect_to_says_what_to_write(text):
    with pytest.raises(BadInput, match="Write it like"):
        ConnectTo.parse(text)
