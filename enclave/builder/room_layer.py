"""The layer that [exec] adds to a bundle: the files that are the room's own."""

from collections.abc import Sequence

import msgspec

from enclave.backends.seam import Packager, Roots
from enclave.builder.agent_layer import add_ca_roots
from enclave.builder.cache import LayerCache
from enclave.builder.probe import Interpreter
from enclave.bundle import index
from enclave.bundle.layers import Layer, Summary
from enclave.bundle.room_view import room_config, room_entries
from enclave.config import BundleConfig, Exec
from enclave.contract import layout
from enclave.guest import importer
from enclave.jail.address_plan import NetworkPlan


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
    config = room_config(agent, limits)
    # With no index for /app, the boot script knows that it is in a room.
    roots = {root: layer for root, layer in roots.items() if layer not in (None, "agent")}
    certifi = {path: data for each in below for path, data in each.summary.withheld.items()}

    own = cache.uncached()
    own.add_folder(layout.AGENT_FOLDER)  # empty: every backend starts there
    own.add(layout.CONFIG, msgspec.json.encode(config, order="deterministic"))
    own.add(importer.HOOK_SETTINGS, b"")  # a room tells the host nothing
    own.add_roots(roots)
    add_ca_roots(own, certifi, (), interpreter)
    for path, data in NetworkPlan(()).files.items():
        own.add(path, data)

    covered = {entry.path for entry in own.summary.entries}
    seen = room_entries(entry for each in below for entry in each.summary.entries).values()
    entries = [*(entry for entry in seen if entry.path not in covered), *own.summary.entries]
    whole, last = Layer(own.file, Summary(entries=entries, withheld=certifi)), cache.uncached()
    if measured := packager.for_room(config).fill(last, [whole], config, roots):
        measurement = measured.value
    else:
        measurement = index.measure(index.encode_index([*entries, *last.summary.entries]))

    layer = cache.uncached()
    for part in (own, last):
        for entry in part.summary.entries:
            if entry.mode == index.FOLDER:
                layer.add_folder(index.ROOM + entry.path)
            else:
                executable = entry.mode == index.PROGRAM
                layer.add(index.ROOM + entry.path, part.read(entry), executable=executable)
    pinned = msgspec.structs.replace(limits, measurement=measurement)
    return layer, msgspec.structs.replace(agent, exec=pinned)
