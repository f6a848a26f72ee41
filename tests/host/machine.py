"""A virtual machine with UEFI firmware and a TPM, and with no network device."""

import json
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support import eventually

OVMF = Path("/usr/share/OVMF")
PATIENCE = 3600  # seconds for a boot or a script: an emulated processor is some 20 times slower
# The last two spare qemu much translating, such as of all of Python for each new process.
KERNEL_LINE = "root=/dev/nvme0n1 rw console=ttyS0 quiet norandmaps mitigations=off"
# The machine's clock counts its instructions, so no timeout in it depends on the load outside.
PROCESSOR = "-accel tcg -cpu Westmere -icount shift=0"


class Machine:
    """Boots what make-disk.sh left in `folder`. The disk and the TPM last from boot to boot."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._running = ExitStack()
        self._qemu = None
        self.tpm_vendor = self._make_tpm()

    def _make_tpm(self) -> str:
        """Return the certificates of the authority with which swtpm's own tools vouch for it."""
        state, vendor = self.folder / "tpm", self.folder / "vendor"
        state.mkdir()
        vendor.mkdir()
        (vendor / "ca.conf").write_text(
            f"statedir = {vendor}\nsigningkey = {vendor}/signkey.pem\n"
            f"issuercert = {vendor}/issuercert.pem\ncertserial = {vendor}/certserial\n"
        )
        (vendor / "setup.conf").write_text(
            f"create_certs_tool = {shutil.which('swtpm_localca')}\n"
            f"create_certs_tool_config = {vendor}/ca.conf\n"
            "create_certs_tool_options = /etc/swtpm-localca.options\n"
        )
        command = ["swtpm_setup", "--tpm2", "--tpmstate", state, "--config", vendor / "setup.conf"]
        command += ["--create-ek-cert", "--pcr-banks", "sha256"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return "".join(path.read_text() for path in vendor.glob("*cert.pem"))

    def boot(self, *, secure_boot=True, kernel_options=""):
        """Boot through Debian's signed shim and GRUB, after shutting down if it is running."""
        if self.is_running:
            self._send("systemctl poweroff", "root")  # no answer may come
            self._qemu.wait(PATIENCE)
        self.stop()
        folder = self.folder
        menu = folder / "esp/EFI/debian/grub.cfg"
        menu.parent.mkdir(exist_ok=True)
        menu.write_text(f"linux /vmlinuz {KERNEL_LINE} {kernel_options}\nboot\n")
        variables = "OVMF_VARS_4M.ms.fd" if secure_boot else "OVMF_VARS_4M.fd"
        shutil.copy(OVMF / variables, folder / "variables.fd")
        for name in ("tpm.sock", "commands.sock"):
            (folder / name).unlink(missing_ok=True)

        self._start("swtpm socket --tpm2 --tpmstate dir=tpm --ctrl type=unixio,path=tpm.sock")
        eventually((folder / "tpm.sock").exists)
        listener = self._running.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "commands.sock"))
        listener.listen()
        listener.settimeout(60)
        self._qemu = self._start(f"""qemu-system-x86_64 -nodefaults -nic none -display none
            -no-reboot -machine q35,smm=on {PROCESSOR} -m 2G -serial file:console.log
            -global driver=cfi.pflash01,property=secure,value=on
            -drive if=pflash,format=raw,readonly=on,file={OVMF}/OVMF_CODE_4M.secboot.fd
            -drive if=pflash,format=raw,file=variables.fd
            -drive if=none,id=esp,format=raw,readonly=on,file=fat:esp
            -device virtio-blk-pci,drive=esp,bootindex=0
            -drive if=none,id=root,format=raw,cache=unsafe,file=disk.raw
            -device nvme,drive=root,serial=root
            -chardev socket,id=tpm,path=tpm.sock -tpmdev emulator,id=tpm,chardev=tpm
            -device tpm-tis,tpmdev=tpm -device virtio-serial-pci
            -chardev socket,id=commands,path=commands.sock
            -device virtserialport,chardev=commands,name=commands""")
        connection = self._running.enter_context(listener.accept()[0])
        connection.settimeout(PATIENCE)
        self._port = self._running.enter_context(connection.makefile("rw"))
        assert self._answer() == "ready"

    def attempt(self, script, user="root") -> subprocess.CompletedProcess:
        """Run a bash script in a login of `user`. It ends at the first command that fails."""
        self._send(script, user)
        done = subprocess.CompletedProcess(script, *self._answer())
        with open(self.folder / "scripts.log", "a") as log:
            print(f"{time.strftime('%X')} {user}$ {script}\n{done.stdout}{done.stderr}", file=log)
        return done

    def run(self, script, user="root") -> str:
        done = self.attempt(script, user)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def write(self, path, text, user="root"):
        self.run(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}", user)

    @property
    def is_running(self):
        return self._qemu is not None and self._qemu.poll() is None

    def stop(self):
        self._running.close()

    def _send(self, script, user):
        print(json.dumps([user, script]), file=self._port, flush=True)

    def _answer(self):
        try:
            return json.loads(self._port.readline())
        except (OSError, ValueError) as error:
            console = (self.folder / "console.log").read_text(errors="replace")
            raise AssertionError(f"The machine does not answer:\n{console[-4000:]}") from error

    def _start(self, command):
        process = self._running.enter_context(subprocess.Popen(command.split(), cwd=self.folder))
        self._running.callback(process.kill)
        return process
