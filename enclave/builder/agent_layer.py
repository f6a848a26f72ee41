"""The last layer: the agent, its measured folders, and /etc."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from attest.errors import BadInput
from enclave.builder.ignore import IGNORE_NAME
from enclave.builder.libraries import LOADER_CACHE, Libraries, libraries_in, loader_cache
from enclave.builder.probe import Interpreter
from enclave.builder.selection import Selection
from enclave.builder.sources import Sources
from enclave.bundle.index import FOLDER, is_within
from enclave.bundle.layers import Layer
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.contract.layout import USER_ID
from enclave.events import hook
from enclave.guest.importer import HOOK_SETTINGS
from enclave.jail.address_plan import NetworkPlan
from enclave.manifest import Manifest

_ETC = {
    "/etc/nsswitch.conf": b"hosts: files dns\npasswd: files\ngroup: files\nservices: files\n",
    "/etc/passwd": f"agent:x:{USER_ID}:{USER_ID}::/tmp:/nonexistent\n".encode(),
    "/etc/group": f"agent:x:{USER_ID}:\n".encode(),
    "/etc/services": b"http 80/tcp\nhttps 443/tcp\n",
}


def fill_agent(
    layer: Layer,
    manifest: Manifest,
    config: BundleConfig,
    interpreter: Interpreter,
    below: Collection[Layer],
    selection: Selection,
) -> dict[str, str | None]:
    """Add the agent's files, and return which pack holds each folder's modules."""
    measured = {layout.AGENT_FOLDER: manifest.folder, **manifest.measured_folders}
    mounted = [folder.path for folder in config.files if folder.mode != "measured"]
    files: dict[str, Path] = {}
    for root, folder in sorted(measured.items()):
        inner = [other for other in (*measured, *mounted) if other.startswith(f"{root}/")]
        layer.add_folder(root)
        for relative, source in Sources(folder, selection, measured=root != layout.AGENT_FOLDER):
            path = f"{root}/{relative}"
            if any(is_within(path, other) for other in inner):
                continue  # another folder covers it in the guest
            if source:
                layer.add_file(path, source)
                files[path] = source
                selection.taken_in.add(source)
            else:
                layer.add_folder(path)
    _require_entry(manifest, interpreter, [layer, *below], selection)
    layer.add_pack("agent", layer.within(*measured), {})
    # After the index, so that nothing is imported from a folder that the host fills.
    for path in mounted:
        layer.add_folder(path)
    roots: dict[str, str | None] = {
        interpreter.guest_stdlib: "stdlib",
        interpreter.site_packages: "packages",
        layout.GUEST_FOLDER: "guest",
    }
    roots |= dict.fromkeys(measured, "agent") | dict.fromkeys(mounted)
    layer.add_roots(roots)
    layer.add(HOOK_SETTINGS, hook.settings(config))

    Libraries(layer, interpreter, below).satisfy(files)
    entries = [entry for each in (*below, layer) for entry in each.summary.entries]
    layer.add(LOADER_CACHE, loader_cache(libraries_in(entries)))
    # /etc/hosts and resolv.conf too, or the host would say what `localhost` means under Gramine.
    for path, data in (_ETC | NetworkPlan(config.network).files).items():
        layer.add(path, data)
    certifi = {path: data for each in below for path, data in each.summary.withheld.items()}
    own = [*_rule_anchors(manifest, certifi), *_relay_anchors(config)]
    add_ca_roots(layer, certifi, own, interpreter)
    return roots


def add_ca_roots(
    layer: Layer, certifi: Mapping[str, bytes], own: Collection[bytes], interpreter: Interpreter
) -> None:
    """Write one list of roots to each place where clients look for it by default."""
    roots = b"\n".join([*certifi.values(), *own])
    places = {layout.CA_BUNDLE, *certifi}
    if interpreter.guest_ca_file.startswith(("/usr/", "/etc/")):
        places.add(os.path.normpath(interpreter.guest_ca_file))
    for place in sorted(places):
        layer.add(place, roots)


def _rule_anchors(manifest: Manifest, certifi: Mapping[str, bytes]) -> list[bytes]:
    if not manifest.ca_hosts:
        return []
    from enclave.builder.anchors import rule_anchors

    return rule_anchors(manifest.ca_hosts, b"\n".join(certifi.values()))


def _relay_anchors(config: BundleConfig) -> list[bytes]:
    if not config.relayed_hosts:
        return []
    if not config.broker.relay_key:
        raise BadInput(
            "The broker's identity has no relay_key, so it cannot relay a secret.",
            "Make a new one with `enclave broker init`. For --dev, delete dev in ENCLAVE_HOME.",
        )
    from attest.relay.authority import anchor_pem

    return [anchor_pem(config.broker.relay_key, host) for host in sorted(config.relayed_hosts)]


def _require_entry(
    manifest: Manifest, interpreter: Interpreter, layers: list[Layer], selection: Selection
) -> None:
    entry = manifest.agent.entry
    paths = {each.path for layer in layers for each in layer.summary.entries if each.mode != FOLDER}
    if entry.endswith(".py"):
        if os.path.normpath(f"{layout.AGENT_FOLDER}/{entry}") not in paths:
            steps = map(str, [Path(entry), *Path(entry).parents])
            why = [
                f"Left out {s}: {selection.left_out[s]}." for s in steps if s in selection.left_out
            ]
            raise BadInput(
                " ".join([f"The entry {entry} is not in the bundle.", *why]),
                f"Check `entry` in {manifest.path}, and {IGNORE_NAME}.",
            )
        return
    stem = entry.replace(".", "/")
    folders = (layout.AGENT_FOLDER, interpreter.site_packages, interpreter.guest_stdlib)
    endings = (".py", "/__main__.py")
    if not any(f"{folder}/{stem}{end}" in paths for folder in folders for end in endings):
        # Only a warning: a .pth file or PYTHONPATH may yet supply it.
        layers[0].summary.warnings.append(
            f"The entry module {entry} is neither in the agent's folder nor among its packages."
        )
