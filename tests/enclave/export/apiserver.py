"""A real kube-apiserver and etcd, on loopback, with no node."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.postgres import lasting_port
from tests.tools import tool


class ApiServer:
    def __init__(self, folder, port):
        self._folder = folder
        self.url, self.token = f"https://127.0.0.1:{port}", os.urandom(16).hex()
        self._options = [
            f"--server={self.url}",
            f"--certificate-authority={folder}/apiserver.crt",
            f"--token={self.token}",
        ]
        (folder / "tokens").write_text(f"{self.token},tests,1,system:masters\n")

    def kubectl(self, *words, stdin=""):
        command = [tool("kubectl"), *self._options, *map(str, words)]
        env = {"HOME": str(self._folder)}  # so no kubeconfig of the user's is read
        return subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)

    def dry_run(self, text):
        words = ["create", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl(*words, "--output=json", "--filename=-", stdin=text)

    def admit(self, text):
        """The objects as the server understood them."""
        done = self.dry_run(text)
        assert done.returncode == 0, done.stderr
        return json.loads(f"[{done.stdout.replace(chr(10) + '}' + chr(10) + '{', '},{')}]")

    def add_namespace(self, name, level):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        space = {"kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        account = {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}
        for each in (space, account):
            done = self.kubectl("create", "-f-", stdin=json.dumps({"apiVersion": "v1", **each}))
            assert done.returncode == 0, done.stderr


@contextmanager
def running_api_server(folder):
    ports = set()
    while len(ports) < 3:
        ports.add(lasting_port())
    port, client, peer = ports
    store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    server = ApiServer(folder, port)
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "accounts.key").write_bytes(key)
    commands = {
        "etcd": f"""--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
            --initial-cluster=default={peers}""",
        "kube-apiserver": f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=.
            --token-auth-file=tokens --authorization-mode=RBAC --allow-privileged
            --service-cluster-ip-range=10.96.0.0/16 --service-account-issuer=https://tests.invalid
            --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key""",
    }
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        processes = []
        for name, words in commands.items():
            command = [tool(name), *words.split()]
            process = subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while server.kubectl("get", "--raw=/readyz").returncode:
            assert all(each.poll() is None for each in processes), (folder / "log").read_text()
            time.sleep(0.3)
        server.add_namespace("enclave-agents", "privileged")
        server.add_namespace("enclave-broker", "restricted")
        yield server
