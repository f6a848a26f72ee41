"""Types the commands in the order desk's README, with free ports in place of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress

import pytest

from tests.support import REPOSITORY
from tests.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FOR_GRAMINE = {
    "enclave build": "enclave build --gramine",
    "broker allow": "broker allow --waive console",
    ".bundle --broker $BROKER": ".bundle --backend gramine-direct --broker $BROKER",
}
# Where a reader would wait for a server's first line. The price list refuses this caller.
AWAITS_PRICES = "curl -sk --retry 9 --retry-connrefused -o /dev/null https://127.0.0.1:$PORT\n"
AWAITS_BROKER = "curl -sk --retry 9 --retry-connrefused -o /dev/null $BROKER/healthz\n"


def test_the_order_desk_asks_the_price_list_and_remembers_after_kill_9(backend, tmp_path):
    tool("curl")
    for name in ("price-list", "order-desk"):  # they need none of the gallery's packages
        left = shutil.ignore_patterns("out", "enclave.lock")
        shutil.copytree(REPOSITORY / "manifests" / name, tmp_path / name, ignore=left)
    readme = (tmp_path / "order-desk" / "README.md").read_text()
    script = textwrap.dedent("".join(re.findall(r"```sh\n(.*?) *```", readme, re.DOTALL)))
    changes = {
        "enclave enrol": AWAITS_BROKER + "enclave enrol",
        "start_desk()": AWAITS_PRICES + "start_desk()",
    }
    with ExitStack() as held:
        for port in ("8443", "9001", "9002"):
            free = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            changes[f":{port}"] = f":{free}"
    changes |= FOR_GRAMINE if backend != "sim" else {}
    script = re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], script)
    (here := tmp_path / "here").mkdir()
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-c", script],
        env={**os.environ, "PATH": path, "EXAMPLES": str(tmp_path), "PORT": changes[":9001"][1:]},
        cwd=here,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed = shell.communicate(timeout=800)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert re.findall(r'^\{"customer.*', printed, re.MULTILINE) == [
        '{"customer": "client:shop", "orders": 1, "cents": 3450}',
        '{"customer": "client:shop", "orders": 2, "cents": 12350}',
    ], printed
    assert b"lamp" in (here / "orders" / "orders.db").read_bytes()
    stored = [file.read_bytes() for file in (here / "out").rglob("*") if file.is_file()]
    assert len(stored) > 3
    assert not any(b"lamp" in content for content in stored)
