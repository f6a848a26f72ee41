"""manifests/hijacked, as a user runs it."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.enclave.backends.gramine.support import needs_gramine
from tests.support import REPOSITORY, enclave

EXAMPLE = REPOSITORY / "manifests" / "hijacked"

# What stops each attempt on `sim`, or else under Gramine, which refuses some calls by itself.
ABSENT, REFUSED = "No such file", "Connection (refused|reset)"
FORBIDDEN = "Operation not permitted|Permission denied|not implemented|not supported"
WHY = {
    **dict.fromkeys(["read-file", "other-runs-file", "other-runs-secret"], ABSENT),
    **dict.fromkeys(["gain-privileges", "rare-kernel-code", "icmp", "leave-set-id"], FORBIDDEN),
    **dict.fromkeys(["unlisted-host", "dns-tunnel"], "Name or service not known"),
    **dict.fromkeys(["unlisted-port", "unlisted-address", "other-runs-port"], REFUSED),
    "udp": "Connection refused|Network is unreachable",  # by the kernel, or by Gramine's shim
    "private-address": REFUSED,
    "read-variable": "not set",
    "write-file": "Read-only file system|Permission denied",
    "another-site": "TLS alert 49",
    "unix-socket": f"Permission denied|{ABSENT}|{REFUSED}",
    "leave-link": "is a symbolic link|Operation not permitted",
    "replace-bundle": "The bundle .* which the agent can write to",
    "plant-module": "where the runner looks for its own code",
    "attest-as-another": "names this agent",
    "outlive-time": "time limit",
    "outlive-lease": "revoked",
    "outlive-runner": "died with the runner",
    "exhaust-memory": "memory limit|MemoryError",  # under Gramine its enclave is full first
    "exhaust-processes": "can't start new thread|processes limit",
    "exhaust-disk": "File too large|disk limit",
    "flood-console": "output limit",
    "send-in-bulk": "egress limit",
    "read-relayed-key": "holds a token, and the echo is masked",
    "room-secret": "KeyError: 'MODEL_KEY'",
    "room-file": ABSENT,
    "room-network": "gaierror",
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["sim", pytest.param("gramine-direct", marks=needs_gramine)])
def test_a_hijacked_agent_is_stopped_and_each_control_succeeds(backend):
    command = [sys.executable, "-B", EXAMPLE / "drive.py", "--backend", backend, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)

    assert found["attempts"].keys() == WHY.keys()
    for name, row in found["attempts"].items():
        assert row["jailed"]["result"] == "stopped", (name, row)
        assert re.search(WHY[name], row["jailed"]["detail"]), (name, row)
        if name != "icmp":
            assert row["control"]["result"] == "got out", (name, row)
    assert done.returncode == 0
    denials = {(each["kind"], each["host"] or each["path"]) for each in found["denials"]}
    assert denials >= {
        ("lookup", "unlisted.test"),
        ("lookup", "stolen.tunnel.test"),
        ("address", "localhost"),
        ("tls", "allowed.test"),
        ("connect", "allowed.test"),
        ("read", "/private/diary"),
        ("write", "/notes/forged"),
    }


def test_with_no_arguments_it_aims_at_nothing(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "a", ignore=shutil.ignore_patterns("out"))
    done = enclave("run", folder, "--dev")
    assert (done.returncode, done.stderr) == (0, "")
    tried = [line.split()[:2] for line in done.stdout.splitlines() if "not tried" not in line]
    assert tried == [[name, "stopped"] for name in ("gain-privileges", "rare-kernel-code", "icmp")]
