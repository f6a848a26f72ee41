"""VMs with no boot: the runner inside as an ordinary process, with swtpm for its vTPM.

Each is reached as a rented VM is, so the host's side is the real one too.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from enclave.backends.vm.options import VmOptions
from tests.support import REPOSITORY

UNBOOTED = dict.fromkeys(("vtpm_pcr2", "vtpm_pcr4", "vtpm_pcr9"), "00" * 32)


class RentedVms:
    """`options` leads a runner here. `home` and `identity` are the host's, for its chip."""

    def __init__(self, folder, home, identity, listener):
        self.processes, self._listener = [], listener
        self._words = [folder, home, identity]
        description = {"format": 1, "root_hash": "00" * 32, "files": {}}
        description["expected"] = {"azure-snp": UNBOOTED}
        (folder / "image.json").write_text(json.dumps(description))
        (folder / "firmware").write_text("no firmware")
        self.listening = listener.getsockname()
        self.address = "{}:{}".format(*self.listening)
        self.options = VmOptions(at=self.address, image=folder, firmware=folder / "firmware")

    def serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    command = [sys.executable, "-m", __name__, *self._words]
                    self.processes.append(
                        subprocess.Popen(command, stdin=connection, cwd=REPOSITORY)
                    )


@contextmanager
def rented_vms(home=None, identity="dev"):
    """Yield a listener behind which each connection gets a VM of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        vms = RentedVms(Path(folder), home or os.environ["ENCLAVE_HOME"], identity, listener)
        thread = threading.Thread(target=vms.serve)
        thread.start()
        try:
            yield vms
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            for process in vms.processes:
                process.wait(60)  # each ends once its host has hung up


def _be_a_vm(folder, home, identity):
    from attest.identity import BrokerIdentity
    from enclave.dev.home import DevelopmentHome
    from enclave.host.identity import Enrolment
    from enclave.host.vm.azure import AzureVm
    from enclave.host.vm.paravisor import provision
    from enclave.host.vm.vtpm import Vtpm
    from enclave.vm.main import serve
    from sim.tpm.software import SoftwareTpm

    is_dev = identity.name == "dev"
    broker = DevelopmentHome(home).identity() if is_dev else BrokerIdentity.load(identity)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        os.environ["ENCLAVE_HOME"] = own
        vek = provision(Path(own, "tpm"), Enrolment(home, broker), folder / "firmware")
        with SoftwareTpm(Path(own, "tpm")) as tpm:
            hardware = AzureVm(Vtpm(tpm.exchange))
            hardware.vek = vek  # as Azure's metadata service would give it
            serve(0, own, lambda: hardware)


if __name__ == "__main__":
    _be_a_vm(*map(Path, sys.argv[1:]))
