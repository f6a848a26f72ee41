"""A real tinyproxy that wants a password, and knows names that this machine does not."""

import re
import socket
import subprocess
import time

import pytest

from attest.base.net.proxy import Proxy
from tests.tools import tool

PASSWORD = "hunter2-in-the-proxy"
NAMES = "api.example.com a.wild.test api.model.test moved.test pccs.test broker.test"


class Tinyproxy:
    def __init__(self, port, log):
        self.port, self._log, self._seen = port, log, 0
        self.password = PASSWORD

    def url(self, password=PASSWORD):
        return f"http://ada:{password}@127.0.0.1:{self.port}"

    def proxy(self, *exceptions, password=PASSWORD):
        return Proxy.choose(self.url(password), exceptions)

    def asked(self):
        """The requests since the last call."""
        requests = re.findall(r"Request \(file descriptor \d+\): (\S+ \S+)", self._log.read_text())
        fresh, self._seen = requests[self._seen :], len(requests)
        return fresh


@pytest.fixture(scope="session")
def _running(tmp_path_factory):
    program, folder = tool("tinyproxy"), tmp_path_factory.mktemp("tinyproxy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "hosts").write_text(f"127.0.0.1 {NAMES}\n")
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    # The filter holds it to those names, which all lead to loopback.
    (folder / "filter").write_text("".join(f"^{name}$\n" for name in NAMES.split()))
    (folder / "config").write_text(
        f"Listen 127.0.0.1\nPort {port}\nTimeout 60\nBasicAuth ada {PASSWORD}\nLogLevel Connect\n"
        f'LogFile "{folder}/log"\nFilter "{folder}/filter"\nFilterDefaultDeny Yes\n'
    )
    command = ["bwrap", "--bind", "/", "/", "--unshare-pid", "--die-with-parent"]
    for name in ("hosts", "nsswitch.conf"):
        command += ["--ro-bind", folder / name, f"/etc/{name}"]
    with subprocess.Popen([*command, program, "-d", "-c", folder / "config"]) as process:
        try:
            while not _listens(port):
                assert process.poll() is None
                time.sleep(0.01)
            yield Tinyproxy(port, folder / "log")
        finally:
            process.kill()


@pytest.fixture
def tinyproxy(_running):
    _running.asked()
    return _running


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
