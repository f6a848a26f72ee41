"""The host's side of the guest's audit hook: its settings, and the reports that it sends."""

import marshal
import posixpath
import re
from collections.abc import Callable
from typing import Any, cast

from attest.base.net.hosts import as_address, as_name
from enclave.base.reserved import STAND_INS
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.contract.config import HookSettings
from enclave.events.recorder import Recorder
from enclave.events.report import Event, Kind
from enclave.jail.address_plan import NetworkPlan

_OF_THE_RUNNER = (layout.RUNNER_ADDRESS, layout.STDERR_ADDRESS, layout.TRANSFER_ADDRESS)
_LIMITS = {  # those that only make a call fail
    b"processes": "A process died of being refused a new process or thread.",
    b"open_files": "A process died of having too many open files.",
}
_SCRATCH = ("/tmp/", "/dev/", "/proc/self/", "/gramine/", f"{layout.SECRETS_FOLDER}/")  # noqa: S108
_PROGRAM_NAME = re.compile(rb"[A-Za-z0-9_][A-Za-z0-9._+-]{0,62}")
_MAX_SOUGHT = 3
_ROUTINELY_TRIED = (b"lsb_release",)  # by `distro`, and so by several providers' SDKs
# A file that is missing from these is missing on any machine, or a library is probing for it.
_ORDINARY = (
    *("/usr/", "/enclave/", f"{layout.AGENT_FOLDER}/", "/lib/", "/lib64/", "/bin/", "/proc/"),
    *("/sys/", "/etc/ssl/", "/etc/pki/", "/etc/xdg/", "/etc/mime.types", "/etc/boto.cfg"),
    *("/etc/os-release", "/etc/lsb-release", "/etc/debian_version", "/etc/redhat-release"),
    *("/etc/localtime", "/etc/timezone", "/etc/zoneinfo/", "/var/db/zoneinfo"),
    *("/etc/sysconfig/clock", "/etc/conf.d/clock", "/etc/machine-id", "/var/lib/dbus/machine-id"),
)


def is_on(config: BundleConfig) -> bool:
    """Reports show the host what the agent tried, so the default is off if anything is hidden."""
    chosen, default = config.agent.audit_hook, config.broker.simulated and not config.sealed
    return default if chosen is None else chosen


def settings(config: BundleConfig) -> bytes:
    """The hook's settings. They are measured with the bundle, so the host cannot turn it on."""
    if not is_on(config):
        return b""
    # No name in a sealed folder is ever reported, not even for a write to a sealed input.
    writable = [each for each in config.files if each.mode == "write" or each.sealed]
    values: HookSettings = {
        "runner": layout.RUNNER_ADDRESS,
        "of_the_runner": tuple(address for address, _ in _OF_THE_RUNNER),
        "stand_ins": str(STAND_INS.network_address).removesuffix("0.0"),
        "own_names": ("localhost", layout.HOST_NAME, "::1", "::", "0.0.0.0", ""),  # noqa: S104
        "first_script": layout.BOOT_SCRIPT,
        "readable": (*(f"{each.path}/" for each in config.files), *_SCRATCH, *_ORDINARY),
        "writable": (*(f"{each.path}/" for each in writable), *_SCRATCH),
    }
    return marshal.dumps(cast(Any, values), 2)  # later versions depend on reference counts


class GuestReports:
    """Turns the hook's reports into events. The agent can forge a report, so we choose the words.

    `host_at` says which host an address in the jail stands for.
    """

    def __init__(
        self,
        config: BundleConfig,
        plan: NetworkPlan,
        host_at: Callable[[str, int], str],
        recorder: Recorder,
    ) -> None:
        self._config, self._plan = config, plan
        self._host_at, self._record = host_at, recorder.record
        self._sought: list[bytes] = []

    def hear(self, report: bytes) -> None:
        """Record one report, unless it is malformed or is about something that is allowed."""
        word, number, name = (*report.split(b" ", 2), b"", b"")[:3]
        if not (number.isdigit() and len(number) <= 5 and name):
            return
        match word:
            case b"read" | b"write":
                self._file(cast(Kind, word.decode()), name, is_folder=number != b"0")
            case b"socket":
                self._file("socket", name, is_folder=False)
            case b"resolve" | b"connect" | b"udp" if 0 < int(number) < 65536:
                self._peer(word, name, int(number))
            case b"program" if _PROGRAM_NAME.fullmatch(name) and name not in _ROUTINELY_TRIED:
                if number == b"0":
                    self._program(name, "the bundle has no such program")
                else:
                    self._sought = [*self._sought[1 - _MAX_SOUGHT :], name]
            case b"limit" if name in _LIMITS:
                self._record(Event("limit", "guest", _LIMITS[name], name=name.decode()))

    def explain_failure(self) -> None:
        """Record the programs that the agent last looked for. Libraries look for many in vain."""
        for name in self._sought:
            self._program(name, "the agent looked for it, and the bundle has no such program")

    def _program(self, name: bytes, reason: str) -> None:
        path = f"/usr/bin/{name.decode()}"
        if name.decode() in self._config.agent.programs:
            reason = "it is in /usr/bin, and the agent expects it elsewhere"
        self._record(Event("program", "guest", reason, path=path), path)

    def _file(self, kind: Kind, name: bytes, *, is_folder: bool) -> None:
        path = name.decode(errors="surrogateescape")
        if posixpath.normpath(f"/{path.lstrip('/')}") != path:
            return
        given = next((f for f in self._config.files if f"{path}/".startswith(f"{f.path}/")), None)
        if given and (kind != "write" or given.mode == "write"):
            return
        reason = "it is in no folder that the manifest gives"
        if given:
            reason = f"{given.path} is read-only"
        elif kind == "write":
            reason = "only /tmp and `write` folders can be written to"
        folder = given.path if given else path if is_folder else posixpath.dirname(path)
        self._record(Event(kind, "guest", reason, path=path), folder)

    def _peer(self, word: bytes, name: bytes, port: int) -> None:
        address = as_address(name.decode("latin-1"))
        host = str(address) if address else as_name(name)
        if host is None or (word == b"resolve" and (address or self._plan.knows(host))):
            return  # a connection follows, and is reported if it is refused
        if word == b"connect" and (host, port) in self._plan.routes:
            return
        if address and address in STAND_INS:
            host = self._host_at(host, port)
        elif host == "localhost" and not self._plan.rule_for(host, port):
            host = self._plan.stand_ins[host]  # a rule for the address needs no `private`
        if word == b"udp":
            self._record(Event("udp", "guest", "only TCP leaves the jail", host, port))
        elif not self._plan.rule_for(self._host_at(host, port) if as_address(host) else host, port):
            self._record(Event("connect", "guest", "no [[network]] rule allows it", host, port))
