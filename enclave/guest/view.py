"""Holds the host to the measured index, in every interpreter that starts under Gramine.

Gramine checks a trusted file's bytes, but takes the host's word for which files exist. So the
calls by which Python looks at files are wrapped here, before `os` and `io` take copies of them:

- An answer that differs from the index ends the process. No exception gives the agent a fallback.
- Listings are sorted, because their order would be the host's choice.
- A measured file is verified here, and the caller gets a copy in enclave memory. Otherwise the host
  could fail a later read with any errno. Only a large file on Gramine's list is left to Gramine.

The importer runs this file outside `sys.modules`. Like the importer, it imports built-ins alone.
The shim does as much for native code, in `measured.c`, but the supervisor has no shim to ask.
"""

import _frozen_importlib_external
import _imp
import _io
import _stat
import errno
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Self

    from enclave.guest import importer
else:
    importer = sys.modules["_enclave_importer"]

MAX_COPIED_BYTES = 16 * 2**20

FOLDER, ABSENT, UNMEASURED = "folder", "absent", "unmeasured"
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_STREAMS = {"/dev/stdout": 1, "/proc/self/fd/1": 1, "/dev/stderr": 2, "/proc/self/fd/2": 2}
_LOADER_COULD_NOT_READ = (
    *("cannot open shared object", "cannot read file data", "cannot stat shared object"),
    *("failed to map segment", "file too short"),
)

_REAL_PATH = "/gramine/real"  # as in `shim`, which cannot be imported here
_SEMAPHORES = "/enclave/guest/enclave/guest/shim/semaphores.py"

_open, _open_stream, _stat_call = posix.open, _io.open, posix.stat
_tables: "dict[str, importer.Table]" = {}


def table_of(folder: str) -> "importer.Table":
    """What a measured folder holds: its layer's files, the build's, and the way to other roots."""
    if folder not in _tables:
        table: importer.Table = {}
        for layer in (importer.layer_of(""), importer.layer_of(folder)):
            table |= layer.table(folder) if layer else {}
        for root, _ in importer.roots:
            if root.startswith(f"{folder}/"):
                table[root[len(folder) + 1 :].partition("/")[0]] = None
        if not table:
            return table  # no such folder, and there is no end of those
        _tables[folder] = table
    return _tables[folder]


def _entry(path: str) -> "importer.File | str":
    if importer.layer_of(path) is None:
        return UNMEASURED
    folder, _, name = path.rpartition("/")
    return (path and table_of(folder).get(name, ABSENT)) or FOLDER


def _look_up(
    given: "Any", dir_fd: int | None = None, follows: bool = True
) -> "tuple[str, importer.File | str]":
    """The plain form of a path or descriptor, and what the index has there. The root is "".

    The shim tells where a link leads only once a call has followed one, so make the call first.
    """
    try:
        given = bytes(given) if isinstance(given, bytearray | memoryview) else given
        name = _name_of(given) if isinstance(given, int) else posix.fspath(given)
        if isinstance(name, bytes):
            name = name.decode(errors="surrogateescape")
        if name and name[0] != "/":
            name = f"{posix.getcwd() if dir_fd is None else _name_of(dir_fd)}/{name}"
        if name and (".." in name or importer.layer_of(name) is None):
            name = _through_links(name, follows)
    except OSError:
        name = ""
    return follow(name) if name else ("", UNMEASURED)


def follow(name: str) -> "tuple[str, importer.File | str]":
    """The plain form of an absolute path with no link in it, and what the index has there."""
    path = ""
    for part in name.split("/")[1:]:
        if part not in ("", ".", ".."):
            path += f"/{part}"
        elif (entry := _entry(path)) != FOLDER and (path, None) not in importer.roots:
            return path, UNMEASURED if entry == UNMEASURED else ABSENT
        elif part == "..":
            path = path.rpartition("/")[0]
    return path, _entry(path)


def _through_links(name: str, follows: bool) -> str:
    """Links lie in the supervisor's folders alone, but may lead out of them."""
    way, slash, last = (name, "", "") if follows else name.rpartition("/")
    try:
        way = posix.readlink(_REAL_PATH + way) or way
    except OSError:  # in the supervisor, which has no links
        return name
    return way + slash + last


def _name_of(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")  # Gramine answers this itself


def _require_absent(path: str, entry: "importer.File | str", error: OSError) -> None:
    if entry != UNMEASURED and (entry != ABSENT or error.errno not in NOT_THERE):
        importer.stop(path)


def _require_no_folder(path: str, entry: "importer.File | str", error: OSError) -> None:
    _require_absent(path, ABSENT if isinstance(entry, tuple) else entry, error)


def _require_kind(path: str, entry: "importer.File | str", is_folder: bool, is_file: bool) -> None:
    agrees = is_file if isinstance(entry, tuple) else entry == FOLDER and is_folder
    if entry != UNMEASURED and not agrees:
        importer.stop(path)


def _require_state(path: str, entry: "importer.File | str", state: "posix.stat_result") -> None:
    same_size = isinstance(entry, tuple) and state.st_size == entry[0]
    mode = state.st_mode
    _require_kind(path, entry, _stat.S_ISDIR(mode), _stat.S_ISREG(mode) and same_size)


def _checked_stat(real: "Any", path: "Any", **options: "Any") -> "Any":
    if isinstance(path, int):
        return real(path, **options)
    way = options.get("dir_fd"), real is _stat_call and options.get("follow_symlinks", True)
    try:
        state = real(path, **options)
    except OSError as error:
        _require_absent(*_look_up(path, *way), error)
        raise
    _require_state(*_look_up(path, *way), state)
    return state


def _checked_chdir(real: "Any", path: "Any") -> None:
    try:
        real(path)
    except OSError as error:
        _require_no_folder(*_look_up(path), error)
        raise
    _require_kind(*_look_up("."), is_folder=True, is_file=False)


def _checked_access(real: "Any", path: "Any", mode: int, **options: "Any") -> "Any":
    allowed = real(path, mode, **options)
    name, entry = _look_up(path, options.get("dir_fd"), options.get("follow_symlinks", True))
    if entry != UNMEASURED and not mode & ~posix.R_OK and allowed != (entry != ABSENT):
        importer.stop(name)
    return allowed


def _checked_listing(real: "Any", path: "Any" = None) -> "Any":
    """For both `listdir` and `scandir`."""
    given = "." if path is None else path
    try:
        listing = real(path)
        folder, entry = _look_up(given)
        if entry == UNMEASURED:
            return listing
        items = list(listing)
    except OSError as error:
        _require_no_folder(*_look_up(given), error)
        raise
    found = {}
    for item in items:
        name = getattr(item, "name", item)
        found[name.decode(errors="surrogateescape") if isinstance(name, bytes) else name] = item
    if entry != FOLDER:
        importer.stop(folder)
    for name in sorted(table_of(folder).keys() ^ found.keys()):
        importer.stop(f"{folder}/{name}")
    ordered = [found[name] for name in sorted(found)]
    if isinstance(listing, list):
        return ordered
    for name, item in found.items():
        inner = f"{folder}/{name}"
        _require_kind(inner, _entry(inner), item.is_dir(), item.is_file())
    return _Scan(None, ordered)


class _Scan(filter):  # type: ignore[type-arg]
    """What `scandir` returns: an iterator over entries that were already read and checked."""

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        list(self)


def _checked_open(
    real: "Any", path: "Any", flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> "Any":
    writes = flags & (posix.O_ACCMODE | posix.O_CREAT | posix.O_TRUNC)
    follows = not flags & posix.O_NOFOLLOW
    name, entry = ("", UNMEASURED) if writes else _look_up(path, dir_fd, follows)
    file = entry if isinstance(entry, tuple) and not flags & posix.O_DIRECTORY else None
    if file and file[0] <= MAX_COPIED_BYTES:
        return _copy_in_memory(name, file)

    def led_to_the_index() -> bool:
        """Whether the call has just followed this process's first link to a measured folder."""
        return not writes and entry == UNMEASURED != _look_up(path, dir_fd, follows)[1]

    try:
        descriptor = real(path, flags, mode, dir_fd=dir_fd)
    except OSError as error:
        if isinstance(path, str) and path in _STREAMS:  # a socket cannot be opened again by name
            return posix.dup(_STREAMS[path])
        if file:  # Gramine opens nothing that is not on its list
            return _copy_in_memory(name, file)
        if led_to_the_index():
            return _checked_open(real, path, flags, mode, dir_fd=dir_fd)
        _require_no_folder(name, entry, error)
        raise
    if led_to_the_index():
        posix.close(descriptor)
        return _checked_open(real, path, flags, mode, dir_fd=dir_fd)
    if entry != UNMEASURED:
        _require_state(name, entry, posix.fstat(descriptor))
    return descriptor


def _checked_stream(real: "Any", file: "Any", *arguments: "Any", **options: "Any") -> "Any":
    """The built-in `open`, which by itself would not go through `posix.open`."""
    has_opener = any(arguments[6:]) or options.get("opener")
    if has_opener or isinstance(file, int):
        return real(file, *arguments, **options)
    return real(file, *arguments[:6], **options | {"opener": _opener})


def _opener(path: "Any", flags: int) -> "Any":
    return _checked_open(_open, path, flags, 0o666)


def _copy_in_memory(name: str, file: "importer.File") -> int:
    # Of this call alone: a signal handler or a finaliser may open another file meanwhile.
    call, data = object(), importer.read_verified(name, file)
    # The supervisor knows by the rest of its name which file a lock on it is for.
    flat = name.encode(errors="surrogateescape").replace(b"/", b"|")[-200:]
    path = f"{importer.PRIVATE_MEMORY}/{id(call)}||".encode() + flat
    with _open_stream(path, "wb") as copy:
        copy.write(data)
    try:
        return _open(path, posix.O_RDONLY)
    finally:
        posix.unlink(path)


def _checked_extension(real: "Any", *arguments: "Any") -> "Any":
    """The dynamic loader opens an extension's libraries, and the host could withhold one."""
    try:
        return real(*arguments)
    except ImportError as error:
        library, _, reason = str(error).partition(": ")
        if reason.startswith(_LOADER_COULD_NOT_READ):
            name = library.rpartition("/")[2]
            if any(layer.holds(name) for _, layer in importer.roots if layer):
                importer.stop(library)
        raise


class _Substitutes:
    """Finds what takes the place of two modules that need more than Gramine has."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, _target: object = None) -> "Any":
        if name == "_multiprocessing":
            source = _SEMAPHORES
        elif name == "multiprocessing.popen_forkserver":  # which sends descriptors over a socket
            source = f"{path[0]}/popen_spawn_posix.py"
        else:
            return None
        loader = importer.PackLoader(name, source)
        return _frozen_importlib_external.spec_from_file_location(name, source, loader=loader)


class _Checked:
    """Stands in for a built-in function. Like one, it pickles by name and is never a method."""

    def __init__(self, real: "Any", check: "Callable[..., Any]") -> None:
        self.__wrapped__, self._check = real, check
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(real, name))

    def __call__(self, /, *arguments: "Any", **options: "Any") -> "Any":
        try:
            return self._check(self.__wrapped__, *arguments, **options)
        except (OSError, ImportError) as error:
            _hide_our_frames(error)
            raise

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _hide_our_frames(error: BaseException) -> None:
    while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
        error.__traceback__ = error.__traceback__.tb_next


def install() -> None:
    """Replace the built-in functions with their checked forms."""
    checks: list[tuple[object, str, Callable[..., Any]]] = [
        (posix, "stat", _checked_stat),
        (posix, "lstat", _checked_stat),
        (posix, "access", _checked_access),
        (posix, "chdir", _checked_chdir),
        (posix, "listdir", _checked_listing),
        (posix, "scandir", _checked_listing),
        (posix, "open", _checked_open),
        (_io, "open", _checked_stream),
        (_imp, "create_dynamic", _checked_extension),
    ]
    for module, name, check in checks:
        setattr(module, name, _Checked(getattr(module, name), check))
    sys.meta_path.insert(0, _Substitutes)
