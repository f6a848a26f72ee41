"""What a hostile host could still see or change, even with SGX working as designed."""

from collections.abc import Collection, Iterable

import msgspec

from enclave.config import BundleConfig

_HTTPS_PORT = 443
_SWITCHES = {
    "host_args": "the host adds any arguments it likes",
    "host_stdin": "the host writes the agent's standard input",
    "audit_hook": "the host reads the names of refused files, and of hosts whose calls are refused",
}
_MODES = {
    "read": "the host reads this folder, and chooses what the agent finds in it",
    "write": "the host reads all that the agent writes here, and can change it",
}
_TRAFFIC = "the host reads and changes this traffic, unless the agent uses TLS and verifies it"
_PUBLIC = "anyone who reaches this port, the host included, can call the agent and read its answers"

# True of every bundle, so there is nothing to decide and nothing to waive.
UNAVOIDABLE = (
    "read the bundle itself, and see which of its files are opened",
    "see whom the agent talks to, when and how much, and read what it sends without TLS",
    "see roughly how large each sealed folder is and how much of it changes when, and withhold it",
    "reach the agent's UDP sockets, and in a bundle of an earlier release all of its loopback",
    "set the clock, send SIGTERM, and stop any process or the whole run",
)
# How that differs if the bundle runs in a confidential VM.
IN_A_VM = (
    "the host reads the bundle, but sees neither which of its files are opened nor its loopback",
    "it reads the exit code, the totals of use, and the kind and time of each denial",
    "it still sees traffic and sealed folders as above, sets the clock, and can stop the VM",
)


class Exposure(msgspec.Struct, frozen=True):
    """Something that the manifest opens to the host. `name` is what the owner waives."""

    name: str
    risk: str


def exposures(config: BundleConfig) -> list[Exposure]:
    """All that this manifest opens to the host."""
    found = []
    if config.agent.console != "sealed":
        masks = ", with no secret masked" if config.agent.console == "raw" else ""
        risk = f"the host reads stdout and stderr{masks}, and can forge them"
        found.append(Exposure("console", risk))
    found += [Exposure(key, _SWITCHES[key]) for key in _SWITCHES if getattr(config.agent, key)]
    for folder in config.files:
        if folder.mode in _MODES and not folder.sealed:
            found.append(Exposure(folder.path, _MODES[folder.mode]))
    for rule in config.network:
        is_always_tls = rule.agent or rule.host in config.relayed_hosts
        if rule.port != _HTTPS_PORT and not is_always_tls:
            found.append(Exposure(f"{rule.host}:{rule.port}", _TRAFFIC))
    return found + public_ports(config)


def public_ports(config: BundleConfig) -> list[Exposure]:
    """The exposures that reach beyond the host, and so matter in a simulation too."""
    return [Exposure(f"public:{each.port}", _PUBLIC) for each in config.listen if each.public]


def unwaived(found: Iterable[Exposure], waivers: Collection[str]) -> list[Exposure]:
    """Those that no waiver names. A waiver is a name, or several joined by commas."""
    names = {*waivers, *(name.strip() for words in waivers for name in words.split(","))}
    return [exposure for exposure in found if exposure.name not in names]
