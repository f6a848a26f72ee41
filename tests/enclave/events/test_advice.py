"""Each suggestion goes through the real manifest parser, and must then allow what was refused."""

import random

import pytest

from enclave.config import Folder, NetworkRule
from enclave.events.network import NetworkEvent
from enclave.jail.address_plan import NetworkPlan
from enclave.services.gateway import dns
from enclave.services.gateway.server import WITHDRAWN
from tests.enclave.events.support import EXITED, following, parsed


async def advised(recorder, folder):
    denials = (await recorder.finish(EXITED)).denials
    return denials, parsed(folder, *following(each.allow for each in denials))


@pytest.mark.parametrize(
    ("kind", "host", "port", "rule"),
    [
        ("lookup", "new.example", None, NetworkRule("new.example", 443)),
        ("connect", "a.example", 80, NetworkRule("a.example", 80)),
        ("connect", "2001:db8::7", 22, NetworkRule("2001:db8::7", 22)),
        ("address", "a.example", 443, NetworkRule("a.example", 443, private=True)),
        ("address", "x.b.example", 443, NetworkRule("x.b.example", 443, private=True)),
    ],
)
async def test_a_host_gets_the_narrowest_rule(recorder, config, tmp_path, kind, host, port, rule):
    recorder.network(NetworkEvent(False, kind, host, port, "why"))
    _, changed = await advised(recorder, tmp_path)
    assert set(changed.network) - set(config.network) == {rule}


@pytest.mark.parametrize(
    ("kind", "host", "port", "reason"),
    [
        ("lookup", "*.example.com", None, "the parser would take it as a wildcard"),
        ("lookup", r"a\"\n[limits]", None, "no host name"),
        ("lookup", " new.example", None, "the parser would spell it differently"),
        ("connect", "127.77.3.4", 443, "the gateway's own"),
        ("connect", "224.0.0.1", 80, "not one machine"),
        ("connect", "x.b.example", 443, WITHDRAWN),
        ("tls", "a.example", 443, "no rule lifts the check"),
    ],
)
async def test_nothing_is_suggested_that_would_not_help(recorder, kind, host, port, reason):
    recorder.network(NetworkEvent(False, kind, host, port, reason))
    [denial] = (await recorder.finish(EXITED)).denials
    assert denial.allow == ""


async def test_a_look_up_takes_the_port_that_the_guest_names(recorder, hear, config, tmp_path):
    recorder.network(NetworkEvent(False, "lookup", "db.example", None, "why"))
    hear(b"resolve 5432 DB.example.")
    _, changed = await advised(recorder, tmp_path)
    assert set(changed.network) - set(config.network) == {NetworkRule("db.example", 5432)}


@pytest.mark.parametrize(
    ("reports", "folders"),
    [
        ([b"read 0 /data/a.txt"], [Folder("/data", "read")]),
        ([b"read 1 /data/a"], [Folder("/data/a", "read")]),
        ([b"write 0 /in/x/y"], [Folder("/in", "write")]),
        ([b"write 1 /app/logs"], [Folder("/app/logs", "write")]),
        ([b"write 0 /d/e/f", b"read 0 /d/g"], [Folder("/d", "write")]),
        (['read 0 /"é\\ #\U0001f600/x'.encode()], [Folder('/"é\\ #\U0001f600', "read")]),
        ([b"read 0 /etc/shadow", b"write 0 /app/x", b"read 0 /x", b"socket 0 /var/s"], []),
        ([b"read 0 /srv/x", b"read 0 /a=b/x", b"read 0 /a\nb/x", b"read 0 /\xff/x"], []),
    ],
)
async def test_a_file_gets_its_folder(recorder, hear, config, tmp_path, reports, folders):
    for report in reports:
        hear(report)
    denials, changed = await advised(recorder, tmp_path)
    assert len(denials) == len(reports)
    assert set(changed.files) - set(config.files) == set(folders)
    assert all("\nfrom" not in each.allow for each in denials)


async def test_a_limit_is_doubled(recorder, tmp_path):
    for name in ("memory", "processes", "time", "cpus", "built-in"):
        recorder.limit(name, f"it reached its {name} limit")
    denials, changed = await advised(recorder, tmp_path)
    limits = changed.limits
    assert (limits.memory, limits.processes, limits.time, limits.cpus) == (200 << 20, 16, 180, 1.5)
    assert denials[0].allow.endswith('memory = "200MiB"')
    assert denials[-1].allow == ""


@pytest.mark.parametrize("seed", range(10))
async def test_whatever_the_agent_names_the_advice_parses(recorder, hear, config, tmp_path, seed):
    chance = random.Random(seed)
    pieces = [
        *"abc/////.. *-_\"'\\#=[]\n\r\t\0\x1b\x7f\x85\u2028\u202eé\U0001f600",
        "in",
        "x" * 200,
    ]
    for _ in range(60):
        name = "".join(chance.choices(pieces, k=chance.randint(1, 6))).encode()
        hear(chance.choice([b"read 0 /", b"write 0 /", b"read 1 /", b"write 1 /"]) + name)
        hear(b"connect %d %s" % (chance.choice([0, 80, 65535, 65536]), name))
        hear(chance.randbytes(8))
        label = name[:63]
        query = dns.parse_query(
            b"\0\0\0\0\0\1" + bytes(6) + b"%c%s\0\0\1\0\1" % (len(label), label)
        )
        recorder.network(NetworkEvent(False, "lookup", query.name, None, "why"))
    denials, changed = await advised(recorder, tmp_path)

    assert all(str(each).isprintable() for each in denials)
    assert (changed.agent, changed.limits) == (config.agent, config.limits)
    assert not any("*" in rule.host for rule in set(changed.network) - set(config.network))
    helped = [each for each in denials if each.allow]
    assert helped
    for denial in helped:
        if denial.host:
            assert NetworkPlan(changed.network).knows(denial.host)
        else:
            [folder] = [f for f in changed.files if f"{denial.path}/".startswith(f"{f.path}/")]
            assert folder.mode in (denial.kind, "write")
