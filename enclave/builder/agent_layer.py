"""The layers that each build makes anew: the agent's files with /etc, and the clean room's."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from attest.errors import BadInput
from enclave.backends.seam import Packager, Roots
from enclave.builder.cache import LayerCache
from enclave.builder.libraries import LOADER_CACHE, Libraries, libraries_in, loader_cache
from enclave.builder.machine.system import launcher
from enclave.builder.python import Interpreter
from enclave.builder.selection import Selection
from enclave.builder.sources import Sources
from enclave.bundle.index import FOLDER, PROGRAM, ROOM, encode_index, is_within, measure
from enclave.bundle.layers import Layer, Summary
from enclave.config import BundleConfig, Exec
from enclave.contract import layout
from enclave.events import hook
from enclave.guest.importer import HOOK_SETTINGS
from enclave.jail.address_plan import NetworkPlan
from enclave.manifest import Manifest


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
            if source and "/node_modules/.bin/" in path and (folder / relative).is_symlink():
                # A copy of npm's link would look for its package's files in the wrong folder.
                target = f"{root}/{source.relative_to(folder.resolve())}"
                layer.add(path, launcher([target]), executable=True)
            elif source:
                layer.add_file(path, source)
                files[path] = source
                selection.taken_in.add(source)
            else:
                layer.add_folder(path)
    layer.add_pack("agent", layer.within(*measured), {})
    # After the index, so that nothing is imported from a folder that the host fills.
    for path in mounted:
        layer.add_folder(path)
    roots: dict[str, str | None] = {
        interpreter.guest_stdlib: "stdlib",
        interpreter.site_packages: "packages",
        layout.GUEST_FOLDER: "guest",
    }
    records = (each.record for other in below for each in other.summary.distributions)
    if any(is_within(record, layout.PROJECT_PACKAGES) for record in records):
        roots[layout.PROJECT_PACKAGES] = "project"
    roots |= dict.fromkeys(measured, "agent") | dict.fromkeys(mounted)
    layer.add_roots(roots)
    layer.add(HOOK_SETTINGS, hook.settings(config))

    Libraries(layer, interpreter, below).satisfy(files)
    entries = [entry for each in (*below, layer) for entry in each.summary.entries]
    layer.add(LOADER_CACHE, loader_cache(libraries_in(entries)))
    # /etc/hosts and resolv.conf are measured, or the host would say what `localhost` means.
    for path, data in NetworkPlan(config.network).files.items():
        layer.add(path, data)
    certifi = {path: data for each in below for path, data in each.summary.withheld.items()}
    _add_ca_roots(layer, certifi, _own_anchors(manifest, config, certifi), interpreter)
    return roots


def build_room(
    agent: BundleConfig,
    limits: Exec,
    below: Sequence[Layer],
    roots: Roots,
    interpreter: Interpreter,
    cache: LayerCache,
    packager: Packager,
) -> tuple[Layer, BundleConfig]:
    """Return the layer, and the agent's configuration with the room's measurement pinned in it."""
    from enclave.bundle.room_view import room_config, room_entries  # only [exec] loads it

    config = room_config(agent, limits)
    # With no index for /app, the boot script knows that it is in a room.
    roots = {
        root: layer for root, layer in roots.items() if layer not in (None, "agent", "project")
    }
    certifi = {path: data for each in below for path, data in each.summary.withheld.items()}

    own = cache.uncached()
    own.add_folder(layout.AGENT_FOLDER)  # empty: every backend starts there
    own.add(layout.CONFIG, msgspec.json.encode(config, order="deterministic"))
    own.add(HOOK_SETTINGS, b"")  # a room tells the host nothing
    own.add_roots(roots)
    _add_ca_roots(own, certifi, (), interpreter)
    for path, data in NetworkPlan(()).files.items():
        own.add(path, data)

    covered = {entry.path for entry in own.summary.entries}
    seen = room_entries(entry for each in below for entry in each.summary.entries).values()
    entries = [*(entry for entry in seen if entry.path not in covered), *own.summary.entries]
    whole, last = Layer(own.file, Summary(entries=entries, withheld=certifi)), cache.uncached()
    if measured := packager.for_room(config).fill(last, [whole], config, roots):
        measurement = measured.value
    else:
        measurement = measure(encode_index([*entries, *last.summary.entries]))

    layer = cache.uncached()
    for part in (own, last):
        for entry in part.summary.entries:
            if entry.mode == FOLDER:
                layer.add_folder(ROOM + entry.path)
            else:
                layer.add(ROOM + entry.path, part.read(entry), executable=entry.mode == PROGRAM)
    pinned = msgspec.structs.replace(limits, measurement=measurement)
    return layer, msgspec.structs.replace(agent, exec=pinned)


def _add_ca_roots(
    layer: Layer, certifi: Mapping[str, bytes], own: Iterable[bytes], interpreter: Interpreter
) -> None:
    """Write one list of roots to each place where clients look for it by default."""
    roots = b"\n".join([*certifi.values(), *own])
    places = {layout.CA_BUNDLE, *certifi}
    if interpreter.guest_ca_file.startswith(("/usr/", "/etc/")):
        places.add(os.path.normpath(interpreter.guest_ca_file))
    for place in sorted(places):
        layer.add(place, roots)


def _own_anchors(
    manifest: Manifest, config: BundleConfig, certifi: Mapping[str, bytes]
) -> Iterator[bytes]:
    if manifest.ca_hosts:
        from enclave.builder.anchors import rule_anchors

        yield from rule_anchors(manifest.ca_hosts, b"\n".join(certifi.values()))
    for host in sorted(config.relayed_hosts):
        from attest.relay.authority import anchor_pem

        if not config.broker.relay_key:
            raise BadInput(
                "The broker's identity has no relay_key, so it cannot relay a secret.",
                "Make a new one with `enclave broker init`. For --dev, delete dev in ENCLAVE_HOME.",
            )
        yield anchor_pem(config.broker.relay_key, host)
