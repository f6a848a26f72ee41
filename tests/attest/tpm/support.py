"""Evidence made by a real TPM, and event logs written by hand."""

import hashlib
import json
import random
import struct
import subprocess
from contextlib import closing, contextmanager

import pytest

from attest.errors import Refused
from attest.tpm import load_attestation_key
from attest.wire.encoding import unb64
from enclave.host.tpm.quoting import TpmQuoter

NONCE = bytes(range(32))
NO_ACTION, SEPARATOR, UNUSED, ACTION, VARIABLE = 3, 4, 2, 0x80000007, 0x80000001


@contextmanager
def refused(code, match=None):
    with pytest.raises(Refused, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


def tool(tpm, *words, cwd=None):
    """Run one of tpm2-tools, which share no code of ours."""
    name, *rest = map(str, words)
    done = subprocess.run(
        [f"tpm2_{name}", "-T", tpm.tcti, *rest], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def arguments_of(evidence, nonce=NONCE):
    """KBS evidence as the arguments of `verify_tpm_quote`."""
    quote = evidence["tpm_quote"]
    return {
        "message": unb64(quote["message"]),
        "signature": unb64(quote["signature"]),
        "ak": load_attestation_key(unb64(evidence["ak_public"])),
        "nonce": nonce,
        "pcrs": {"sha256": dict(enumerate(map(bytes.fromhex, quote["pcrs"])))},
    }


def quote_of(tpm, identity):
    with closing(TpmQuoter(tpm.tcti, identity.ak_handle)) as quoter:
        return quoter.quote(NONCE)


def cases(vectors, kind):
    found = sorted((vectors / kind).glob("*/expected.json"))
    assert found
    return [(path.parent, json.loads(path.read_text())) for path in found]


def mutations(seed, data, count):
    """Damaged copies: bits flipped, fields maxed out, runs cut out or put in, ends cut off."""
    chance = random.Random(seed)
    for _ in range(count):
        at = chance.randrange(len(data))
        head, tail = data[:at], data[at:]
        changed = chance.choice(
            [
                head + bytes([tail[0] ^ 1 << chance.randrange(8)]) + tail[1:],
                head + chance.randbytes(1) + tail[1:],
                head + b"\xff" * 4 + tail[4:],
                head + tail[chance.randint(1, 8) :],
                head + chance.randbytes(chance.randint(1, 8)) + tail,
                head,
            ]
        )
        if changed != data:
            yield changed


def sha256(data):
    return hashlib.sha256(data).digest()


def event(pcr, kind, data, measured=None):
    """A crypto-agile event with a SHA-256 digest of `measured`, by default of its data."""
    digest = sha256(data if measured is None else measured)
    return struct.pack("<IIIH32sI", pcr, kind, 1, 0x0B, digest, len(data)) + data


def log_of(*events, algorithms=((0x0B, 32),)):
    spec = b"Spec ID Event03\0" + struct.pack("<I4BI", 0, 0, 2, 0, 2, len(algorithms))
    spec += b"".join(struct.pack("<HH", *each) for each in algorithms) + b"\0"
    return struct.pack("<II20sI", 0, NO_ACTION, b"", len(spec)) + spec + b"".join(events)


def secure_boot_variable(value, guid="61dfe48bca93d211aa0d00e098032b8c"):
    name = "SecureBoot".encode("utf-16-le")
    return bytes.fromhex(guid) + struct.pack("<QQ", 10, len(value)) + name + value


ON, OFF, END = secure_boot_variable(b"\1"), secure_boot_variable(b"\0"), bytes(4)
