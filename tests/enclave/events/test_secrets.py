"""A secret that the agent uses as a path or a host name is in no denial."""

import io
import json
import random
import string
from urllib.parse import quote

import pytest

from attest.errors import Refused
from enclave.base.messages import MessageDecoder
from enclave.contract.messages import Fingerprints
from enclave.events.hook import GuestReports
from enclave.events.network import OTHER_SERVER, NetworkEvent, escaped
from enclave.events.outputs import summary
from enclave.events.recorder import Recorder
from enclave.guest import fingerprints
from enclave.jail.address_plan import AddressBook, NetworkPlan
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.events.support import BASE, EXITED, kinds, parsed
from tests.support import enclave

KEY = "sk-Zq7Lw2Xv9Rt4Mn8Bp3Kd"
SECRETS = [{"name": "key", "env": "KEY"}]


class Run:
    """A recorder, with the guest's real fingerprints for each of the secret's values."""

    def __init__(self, folder, *values, simulated=True):
        config = parsed(folder, {**BASE, "secrets": SECRETS})
        self.recorder, self.sent = Recorder("0123", config), []
        plan = NetworkPlan(config.network)
        host_at = AddressBook(plan).host_at
        self.hear = GuestReports(config, plan, host_at, self.recorder).hear
        for value in values:
            fingerprints.tell(self, {"broker": {"simulated": simulated}}, "key", value.encode())

    def ask(self, message):
        self.sent.append(MessageDecoder(Fingerprints).decode(message.encode()))
        self.recorder.masker.add(self.sent[-1], agent_runs=False)

    def look_up(self, name):
        self.recorder.network(NetworkEvent(False, "lookup", name, None, "why"))

    async def denials(self):
        return (await self.recorder.finish(EXITED)).denials


@pytest.mark.parametrize("simulated", [True, False])
async def test_no_kind_of_event_shows_a_secret(tmp_path, simulated):
    run, sink, key = Run(tmp_path, KEY, simulated=simulated), io.BytesIO(), KEY.lower()
    with run.recorder.recording(sink, simulated):
        for kind in ("lookup", "connect", "address", "limit", "unreachable"):
            run.recorder.network(NetworkEvent(False, kind, f"{key}.b.example", 443, "why"))
        run.recorder.network(NetworkEvent(True, "connect", f"{key}.b.example", 443, "connected"))
        run.recorder.network(NetworkEvent(False, "tls", "a.example", 443, OTHER_SERVER + KEY))
        for report in ("read 1 /{}", "write 0 /in/{}", "socket 0 /{}/s", "udp 53 {}.example"):
            run.hear(report.format(KEY).encode())
        report = await run.recorder.finish(EXITED)
    assert len(kinds(sink.getvalue())) == 13
    for shown in (sink.getvalue().decode(), report.to_json().decode(), *summary(report)):
        assert key[3:11] not in shown.lower()


@pytest.mark.parametrize(
    ("path", "shown", "is_advised"),
    [
        (f"/data/{KEY}.json", "/data/[secret key].json", True),
        (f"/data/{KEY}/a", "/data/[secret key]/a", False),
        (f"/{KEY[:6]}/{KEY[6:]}", "/[secret key]", False),
        (f"/data/old-{KEY[5:14].upper()}", "/data/[secret key]", True),
        ("/data/a.json", "/data/a.json", True),
    ],
)
async def test_only_the_secrets_part_is_masked_and_no_advice_holds_it(
    tmp_path, path, shown, is_advised
):
    run = Run(tmp_path, KEY, "the-value-after-a-rotation")
    run.hear(f"read 0 {path}".encode())
    [denial] = await run.denials()
    assert (denial.path, bool(denial.allow)) == (shown, is_advised)


def test_a_secret_is_found_however_it_is_spelt_or_cut(tmp_path):
    rng = random.Random(11)
    for _ in range(30):
        secret = "".join(rng.choices(string.ascii_letters + string.digits + "+/=_-. ", k=40))
        masker = Run(tmp_path, secret).recorder.masker
        labels = ".".join(secret[at : at + 5] for at in range(0, 40, 5))
        for name in (secret.lower(), quote(secret, safe=""), labels, escaped(secret.encode())):
            left = masker.host(f"{name}.example").replace("[secret key]", "")
            assert "".join(filter(str.isalnum, left)) == "example", (secret, name)
        assert masker.host(f"{'a.' * 126}{secret}"[:255]).rstrip("./").endswith("[withheld]")


async def test_a_hardware_brokers_guest_sends_nothing_and_every_name_is_withheld(tmp_path):
    run = Run(tmp_path, KEY, simulated=False)
    for name in (f"{KEY}.example", "harmless.example", "x.b.example", "a.example"):
        run.look_up(name)
    run.hear(b"write 0 /in/harmless")
    names = [each.host or each.path for each in await run.denials()]
    assert run.sent == []
    assert names == ["[withheld]", "[withheld].b.example", "a.example", "/in/[withheld]"]


async def test_the_brokers_address_is_never_withheld(tmp_path):
    run, sink = Run(tmp_path), io.BytesIO()
    with run.recorder.recording(sink, False):
        run.recorder.network(NetworkEvent(True, "broker", "owner.example", 8443, "down"))
        await run.recorder.finish(EXITED)
    assert b'"hostname":"owner.example"' in sink.getvalue()


def test_an_agent_cannot_add_fingerprints_to_hide_a_name(tmp_path):
    forged = Fingerprints(secret="key", salt=bytes(16), length=8, digests=b"", unusual=False)
    for run in Run(tmp_path, KEY), Run(tmp_path):
        with pytest.raises(Refused, match="not the guest's"):
            run.recorder.masker.add(forged, agent_runs=True)


@pytest.mark.parametrize(
    "backend", ["sim", pytest.param("gramine-direct", marks=[needs_gramine, pytest.mark.slow])]
)
def test_stderr_the_report_and_the_audit_stream_mask_it(tmp_path, backend):
    code = """
        import contextlib, os, socket
        key = os.environ['KEY']
        for path in f'/data/{key}.json', f'/app/{key}', f'/usr/lib/{key}':
            with contextlib.suppress(OSError):
                open(path, 'w')
        for host in f'{key}.paste.example', 'plain.example':
            with contextlib.suppress(OSError):
                socket.create_connection((host, 443))
    """
    secrets = [*SECRETS, {"name": "large", "env": "LARGE"}]
    manifest = write_agent(tmp_path / "a", code, secrets=secrets, attestation={"tpm": False})
    (tmp_path / "key").write_text(KEY)
    (tmp_path / "large").write_text(random.Random(1).randbytes(32 * 1024).hex())
    options = "--secret=key=key", "--secret=large=large", "--report=report", "--audit=audit"
    done = enclave("run", manifest, "--dev", "--backend", backend, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "report").read_text()
    for shown in (done.stderr, report, (tmp_path / "audit").read_text()):
        assert KEY[3:11].lower() not in shown.lower()
        assert "/data/[secret key].json" in shown
        assert "[secret key].paste.example" in shown
    advised = [each["host"] for each in json.loads(report)["denials"] if each["allow"]]
    assert [host for host in advised if host] == ["plain.example"]
