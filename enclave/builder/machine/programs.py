"""One layer for each program: the program, its libraries, its helpers and its data."""

import filecmp
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from attest.errors import BadInput
from enclave.builder.cache import LayerCache
from enclave.builder.libraries import ELF_MAGIC, LOADER, Libraries, libraries_in, search_folders
from enclave.builder.machine.data import Installation, named_in
from enclave.builder.machine.search import Program, find_programs
from enclave.builder.machine.system import launcher
from enclave.builder.python import Interpreter
from enclave.bundle import index
from enclave.bundle.layers import Layer
from enclave.contract import layout
from enclave.guest import importer
from enclave.manifest import Manifest

BIN = "/usr/bin"
MAX_COPY_IN_BIN = 2 * 2**20  # a bundle has no links, so /bin/bash is a second copy

# A launcher sets these, because an MCP client gives its servers few of the agent's variables.
_DEFAULTS = {
    "git": {"GIT_SSL_CAINFO": layout.CA_BUNDLE},
    # With 64 MiB of glibc's for each of its threads, Node would not fit an enclave of 1 GiB.
    "node": {"NODE_EXTRA_CA_CERTS": layout.CA_BUNDLE, "MALLOC_ARENA_MAX": "1"},
    # Or each start would be reported as a blocked look-up of the registry.
    **{name: {"npm_config_update_notifier": "false"} for name in ("npm", "npx")},
}
# Without it, V8 reserves 10 GiB for each WebAssembly memory, and no enclave could run `fetch`.
_SMALL_WASM = "--disable-wasm-trap-handler"
# git has a hundred links to itself, one for each command. It starts only these by such a name.
_COMMANDS = {"git": ("upload-pack", "receive-pack", "upload-archive")}


def program_layers(
    manifest: Manifest,
    python: Interpreter,
    cache: LayerCache,
    below: Sequence[Layer],
    step: Callable[[str], None],
) -> tuple[list[Layer], dict[str, str]]:
    """Return the layers, and for the lock, a digest of each program's files by its name."""
    if not manifest.agent.programs:
        return [], {}
    entries = [entry for layer in below for entry in layer.summary.entries]
    provided = {os.path.basename(e.path) for e in entries if os.path.dirname(e.path) == BIN}
    given = manifest.host_folders
    writable = [given[f.path] for f in manifest.files if f.mode == "write" and f.path in given]
    shared = set(libraries_in(entries).values())
    libraries = [entry for entry in entries if entry.path in shared]

    def fill(program: Program, layer: Layer) -> None:
        step(f"Packing {program.name}")
        _Packer(layer, program, python, [*below, *layers]).pack()

    layers: list[Layer] = []
    digests = {}
    # Only these can clash with a program's files, so a change to the guest packs nothing again.
    outside = (python.site_packages, layout.PROJECT_PACKAGES, layout.GUEST_FOLDER, importer.MODULES)
    inputs = [
        index.measure(index.encode_index(e for e in entries if not e.path.startswith(outside)))
    ]
    for program in find_programs(manifest.agent.programs, provided, writable):
        key = [inputs, program.name, os.fsencode(program.source), program.shebang]
        layers.append(layer := cache.get("program", key, partial(fill, program)))
        inputs.append(layer.digest)
        _check_apart(manifest, program, layer)
        # With the libraries below it, which it may use and which the lock may not cover otherwise.
        files = [*libraries, *layer.summary.entries]
        digests[program.name] = index.measure(index.encode_index(files))
    return layers, dict(sorted(digests.items()))


def relock(path: Path, old: Mapping[str, str], new: Mapping[str, str], locked: bool) -> list[str]:
    """Return a warning for each program that has changed. With `locked`, any change is an error."""
    differing = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    if locked and differing:
        raise BadInput(
            f"{path} was written for other programs than the manifest's on this machine: it "
            f"differs in {', '.join(differing)}, with libraries, helpers and data.",
            "Build with the inputs that it was written for, or without --locked to update it.",
        )
    return [
        f"{path.name} was written for another {name} than this machine's, and has been updated."
        for name in differing
        if name in old and name in new
    ]


def _check_apart(manifest: Manifest, program: Program, layer: Layer) -> None:
    for folder in manifest.files:
        if layer.within(folder.path):
            raise BadInput(
                f"{program.name} has files in {folder.path}, which the manifest gives a folder.",
                "Choose another `path` for that folder.",
            )


class _Packer:
    def __init__(
        self, layer: Layer, program: Program, python: Interpreter, below: Sequence[Layer]
    ) -> None:
        self._layer, self._program = layer, program
        self._installation = Installation(program)
        self._libraries = Libraries(layer, python, below, for_python=False)
        self._taken = {entry.path for each in below for entry in each.summary.entries}

    def pack(self) -> None:
        self._add_program()
        for folder in self._installation.own_folders():
            self._add_tree(folder)
        # The list grows meanwhile: data can be a plug-in, with libraries that name more data.
        searched = set()
        for entry in self._layer.summary.entries:
            data = self._layer.read(entry) if entry.mode == index.PROGRAM else b""
            if data.startswith(ELF_MAGIC) or entry is self._layer.summary.entries[0]:
                for path in named_in(data):
                    if path not in searched:
                        searched.add(path)
                        self._add_tree(path)

    def _add_program(self) -> None:
        program, layer = self._program, self._layer
        command, path = f"{BIN}/{program.name}", self._installation.in_bundle(program.source)
        if not program.shebang:  # it may act on the name that it is called by
            path = f"{os.path.dirname(path)}/{program.name}"
        if os.path.dirname(path) == BIN:
            path = f"/usr/libexec/{program.name}" if program.name in _DEFAULTS else command
        if program.shebang:
            self._add_script(path)
        else:
            self._add_native(path, program.source)
            self._require_runnable()
        if path != command:
            self._add(command, launcher([path], "".join(self._settings())))
        for word in _COMMANDS.get(program.name, ()):
            self._add(f"{command}-{word}", launcher([command, word]))
        entry = next(each for each in layer.summary.entries if each.path == command)
        if entry.size <= MAX_COPY_IN_BIN:
            self._add(f"/bin/{program.name}", layer.read(entry))

    def _settings(self) -> Iterator[str]:
        """The lines of its launcher that set variables."""
        name, layer = self._program.name, self._layer
        for variable, value in _DEFAULTS.get(name, {}).items():
            yield f'export {variable}="${{{variable}-{value}}}"\n'
        # A Node before 20.15 would refuse to start with that option.
        files = map(layer.read, layer.summary.entries)
        if name == "node" and any(_SMALL_WASM.encode() in data for data in files):
            yield f'export NODE_OPTIONS="{_SMALL_WASM} $NODE_OPTIONS"\n'

    def _add_script(self, path: str) -> None:
        self._layer.depend_on(self._program.source)
        data = self._installation.relocated(self._program.source.read_bytes())
        first, _, rest = data.partition(b"\n")
        if os.path.basename(first[2:].split()[0]) == b"env":
            first = b"#!/usr/bin/env " + first[2:].split(None, 1)[1]
        else:
            interpreter, *words = self._program.shebang
            first = os.fsencode(" ".join([f"#!{BIN}/{os.path.basename(interpreter)}", *words]))
        self._add(path, first + b"\n" + rest)

    def _require_runnable(self) -> None:
        from enclave.builder.elf import read_linkage

        source, installation = self._program.source, self._installation
        with open(source, "rb") as file:
            linkage = read_linkage(file)
        if linkage is None or linkage.loader not in (None, LOADER):
            raise BadInput(
                f"{source} is not a program for x86-64 with glibc's loader at {LOADER}.",
                "Use your distribution's build of it, or its makers' build for Linux.",
            )
        if self._libraries.lacking:
            raise BadInput(
                f"{source} needs {', '.join(self._libraries.lacking)}, which this machine lacks.",
                "Install that library, and build again.",
            )
        data = installation.relocated(source.read_bytes()) if installation.is_moved else b""
        if os.fsencode(f"{installation.prefix}/") in data:
            self._layer.summary.warnings.append(
                f"{source} names its own folder, {installation.prefix}, which is elsewhere in the "
                "bundle. If it misses its files there, install it in /usr or /opt."
            )

    def _add_tree(self, top: Path) -> None:
        for source in self._installation.files(self._layer, top):
            path = self._installation.in_bundle(source)
            if path in self._taken or self._is_alias(source):
                continue
            with open(source, "rb") as file:
                is_native = file.read(len(ELF_MAGIC)) == ELF_MAGIC
            if is_native:
                self._add_native(path, source)
            if self._installation.is_conda:
                data = self._installation.relocated(source.read_bytes())
                self._add(path, data, executable=os.access(source, os.X_OK))
            elif path not in self._taken:
                self._taken.add(path)
                self._layer.add_file(path, source)

    def _is_alias(self, source: Path) -> bool:
        """Whether it is the program again under the name of a command, as `git-add` is."""
        name = self._program.name
        copies = filter(os.path.isfile, (source.with_name(name), self._program.source))
        return source.name.startswith(f"{name}-") and any(
            source.samefile(each) or filecmp.cmp(source, each, shallow=False) for each in copies
        )

    def _add_native(self, path: str, source: Path) -> None:
        """Add it with its libraries. Those of its own installation stay beside it."""
        from enclave.builder.elf import read_linkage

        with open(source, "rb") as file:
            linkage = read_linkage(file)
        if linkage is None or path in self._taken:
            return
        installation = self._installation
        self._layer.depend_on(source)
        self._add(path, installation.relocated(source.read_bytes()))
        folders = search_folders(linkage, source.resolve().parent)
        inside = search_folders(linkage, Path(path).parent)
        for name in map(os.path.basename, linkage.needed):
            own = next(filter(os.path.isfile, (Path(each, name) for each in folders)), None)
            beside = installation.in_bundle(own) if own and installation.prefix != "/usr" else ""
            if own and os.path.dirname(beside) in inside and beside.startswith(("/usr/", "/opt/")):
                self._add_native(beside, own)
            else:
                self._libraries.require(name, path, [*folders, str(source.parent)])

    def _add(self, path: str, data: bytes, *, executable: bool = True) -> None:
        if path not in self._taken:
            self._taken.add(path)
            self._layer.add(path, data, executable=executable)
