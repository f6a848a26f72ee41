"""The guest and the host read one definition of each message, and agree on the configuration."""

import json
import random
import typing

import msgspec
import pytest

from enclave import config
from enclave.base.messages import MessageDecoder
from enclave.contract import config as guest_config
from enclave.contract import messages

DECODER = MessageDecoder(
    messages.Ready, messages.TeeQuote, messages.Fingerprints, messages.Unclosed, messages.Transfer
)
FINGERPRINTS = {
    "secret": "key",
    "salt": bytes(16),
    "length": 8,
    "digests": b"\xff",
    "unusual": True,
}


@pytest.mark.parametrize(
    "sent",
    [
        messages.Ready(),
        messages.TeeQuote(report_data=bytes(range(64))),
        messages.Fingerprints(**FINGERPRINTS),
        messages.Transfer(kind="fetch", path="/a\n\u00e9", digest="00"),
    ],
    ids=lambda sent: sent.kind,
)
def test_the_host_reads_what_the_guest_wrote(sent):
    line = sent.encode()
    received = DECODER.decode(line)
    assert (type(received), vars(received)) == (type(sent), {"kind": sent.kind, **vars(sent)})
    assert line.index(b"\n") == len(line) - 1


def test_the_first_release_sent_no_statement_with_unclosed():
    line = b'{"kind": "unclosed", "refused": false, "code": "c", "cause": "d", "whole": true}'
    assert DECODER.decode(line).statement == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (messages.TeeQuote(report_data=bytes(63)).encode(), "length >= 64"),
        (messages.TeeQuote(report_data=bytes(64), measurement="0").encode(), "unknown field"),
        (messages.TeeQuote().encode(), "missing required field `report_data`"),
        (messages.Fingerprints(**FINGERPRINTS | {"length": 3}).encode(), ">= 4"),
        (messages.Fingerprints(**FINGERPRINTS | {"unusual": 1}).encode(), "Expected `bool`"),
        (messages.Starting().encode(), "Invalid value 'starting'"),
        (b"[" * 100_000, "Expected `object`"),
    ],
    ids=range(7),
)
def test_a_message_outside_the_contract_is_refused(line, cause):
    with pytest.raises(ValueError, match=cause):
        DECODER.decode(line)


def test_a_damaged_line_is_refused_or_is_a_whole_message():
    chance, whole = random.Random(1), messages.Fingerprints(**FINGERPRINTS).encode()
    for _ in range(2000):
        line = bytearray(whole)
        line[chance.randrange(len(line))] = chance.randrange(256)
        try:
            received = DECODER.decode(bytes(line))
        except ValueError:
            continue
        assert (len(received.salt), received.length in range(4, 9)) == (16, True)


@pytest.mark.parametrize("name", ["Agent", "Folder", "Secret", "Exec", "Config"])
def test_the_guest_reads_only_keys_that_the_build_writes(name):
    written = getattr(config, "BundleConfig" if name == "Config" else name).__struct_fields__
    assert typing.get_type_hints(getattr(guest_config, name)).keys() <= set(written)


def test_what_the_build_writes_has_the_types_that_the_guest_expects():
    built = config.BundleConfig(
        agent=config.Agent("a", "a.py", args=("x",), env={"A": "b"}),
        broker={"ca": ""},
        files=(config.Folder("/data", "read", sealed=True),),
        secrets=(config.Secret("key", env="KEY"),),
        limits=config.Limits(disk=1),
        exec=config.Exec(time=1.5, memory=1, processes=1, output=2, calls=1),
    )
    read = msgspec.convert(json.loads(msgspec.json.encode(built)), guest_config.Config)
    assert (read["agent"]["args"], read["exec"]["output"], read["limits"]["disk"]) == (["x"], 2, 1)
