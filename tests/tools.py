"""Optional programs, which scripts/test-tools.sh installs."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from tests.support import REPOSITORY


def tool(name):
    folders = os.pathsep.join([str(REPOSITORY / ".cache/tools/bin"), os.environ.get("PATH", "")])
    return shutil.which(name, path=folders) or pytest.skip(
        f"{name} is not installed; scripts/test-tools.sh installs it"
    )


class RealVault:
    def __init__(self, port):
        self.port, self.url, self.root = port, f"http://127.0.0.1:{port}", os.urandom(8).hex()

    def ask(self, method, path, body=None, token=None):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            headers = {"X-Vault-Token": self.root if token is None else token}
            connection.request(method, f"/v1/{path}", body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")
        finally:
            connection.close()

    def post(self, path, **body):
        status, reply = self.ask("POST", path, body)
        assert status in (200, 204), reply
        return reply


@contextmanager
def running_vault(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        vault = RealVault(free.getsockname()[1])
    words = ["server", "-dev", "-dev-no-store-token", f"-dev-listen-address=127.0.0.1:{vault.port}"]
    env = {"HOME": str(home), "VAULT_DEV_ROOT_TOKEN_ID": vault.root}
    command = [tool("vault"), *words, "-log-level=error"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as vault.process:
        try:
            assert any("Root Token" in line for line in vault.process.stdout), "Vault did not start"
            yield vault
        finally:
            vault.process.kill()
