"""Tells the runner of files, ports and programs that the agent is about to be refused.

It only informs: it stops nothing, and the agent can silence it or speak for it.
Python calls it before an operation, so it predicts a refusal from the manifest. Where it cannot
tell, it says nothing.

The importer runs this file in every interpreter, outside `sys.modules`, before `os` exists. A
report is one datagram, "KIND NUMBER NAME", so nothing is kept open, waited for or lost in a fork.
"""

import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from enclave.contract.config import HookSettings
    from enclave.guest import importer

    Arguments = tuple[Any, ...]
else:
    importer = sys.modules["_enclave_importer"]

MAX_NAME_BYTES = 4096
MAX_REMEMBERED = 4096

_WRITING = posix.O_WRONLY | posix.O_RDWR | posix.O_CREAT | posix.O_TRUNC
_INTERNET, _UNIX, _DATAGRAMS = (2, 10), 1, 2  # AF_INET and AF_INET6; AF_UNIX; SOCK_DGRAM
_FREQUENT = {"open", "os.remove"}  # events whose one path comes first
_EMFILE = 24
_HTTPS_PORT = 443
_FIRST_EPHEMERAL_PORT = 32768
_BIN_FOLDERS = ("", "/bin", "/usr/bin", "/usr/local/bin", "/sbin", "/usr/sbin")
_SEPARATORS = str.maketrans(";|&(`", "\n" * 5)
_BEFORE_A_COMMAND = "! { if then elif else while until do exec"
_BUILT_IN = """. : [ } alias break case cd command continue done echo esac eval exit export false fi
    for kill local printf pwd read return set shift test times trap true type ulimit umask unset
    wait"""

_settings: "HookSettings"  # `install` sets these
_readable: "tuple[str, ...]"
_writable: "tuple[str, ...]"
_supervisor = 0  # the id of the guest's own process, whose doings are not the agent's
_alone = False  # the agent has started no other process, so far
_spawner: object = None  # the code that last started a process

_bound: "set[int]" = set()
_told: "set[tuple[str, int, str]]" = set()


def _hook(event: str, arguments: "Arguments") -> None:
    if event in _WATCHED:
        if event in _FREQUENT:  # settled here when all is allowed, since a call costs as much again
            path = arguments[0] if arguments else None
            if type(path) is str and path.startswith(_writable) and ".." not in path:
                return
        try:  # noqa: SIM105 (contextlib is not built in)
            _WATCHED[event](arguments)
        except Exception:  # noqa: BLE001, S110 (it would be raised in the agent)
            pass


def _tell(kind: str, number: int, name: str) -> None:
    if (kind, number, name) in _told or posix.getpid() == _supervisor:
        return
    if len(_told) >= MAX_REMEMBERED:
        _told.clear()
    _told.add((kind, number, name))
    import _socket

    reports = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        raw = name.encode(errors="surrogateescape")[:MAX_NAME_BYTES]
        reports.sendto(b"%s %d %s" % (kind.encode(), number, raw), _settings["runner"])
    finally:
        reports.close()


def _opening(arguments: "Arguments") -> None:
    path, mode, flags = arguments
    if not flags & _WRITING:
        if not (type(path) is str and path.startswith(_readable) and ".." not in path):
            _check("read", path)
    else:
        # The event of `os.open`, which has no mode, leaves out its `dir_fd`.
        _check("write", path, from_here=mode is not None, even_if_there=True)


def _check(
    kind: str,
    given: "Any",
    *,
    from_here: bool = True,
    is_folder: bool = False,
    even_if_there: bool = False,
) -> None:
    if given is None or isinstance(given, int):
        return
    path = _text(given)
    if path[:1] != "/":
        if not path or not from_here or (kind != "write" and ".." not in path):
            return
        path = importer.absolute(path)
    elif "/." in path or "//" in path or path[-1] == "/":
        path = importer.absolute(path)
    if f"{path}/".startswith(_writable if kind == "write" else _readable):
        return
    if "/__pycache__/" not in f"{path}/" and (even_if_there or not posix.access(path, posix.F_OK)):
        _tell(kind, is_folder, path)


def _text(name: "Any") -> str:
    plain: str | bytes = posix.fspath(name)
    return plain.decode(errors="surrogateescape") if isinstance(plain, bytes) else plain


def _listing(arguments: "Arguments") -> None:
    _check("read", arguments[0], is_folder=True)


def _making_folder(arguments: "Arguments") -> None:
    _check("write", arguments[0], from_here=arguments[2] == -1, is_folder=True)


def _changing(*places: "tuple[int, int | None]") -> "Callable[[Arguments], None]":
    """Each place says which argument is a path, and which is its `dir_fd`."""

    def check(arguments: "Arguments") -> None:
        for path, folder in places:
            from_here = folder is None or arguments[folder] == -1
            _check("write", arguments[path], from_here=from_here, even_if_there=True)

    return check


def _opening_database(arguments: "Arguments") -> None:
    if not _text(arguments[0]).startswith((":memory:", "file:")):
        _check("write", arguments[0])


def _resolving(arguments: "Arguments") -> None:
    """The gateway sees the look-up, but not which port it is for."""
    host, port = arguments[:2]
    if host and port and (number := int(port)) != _HTTPS_PORT:
        _tell("resolve", number, _text(host))


def _reaching(arguments: "Arguments") -> None:
    """The runner knows which host an address stands for, and passes over what is allowed."""
    sock, address = arguments
    if not address:
        return
    if sock.family in _INTERNET:
        host, port = _text(address[0]), address[1]
        if host not in _settings["of_the_runner"] and not _may_be_the_agents_own(host, port):
            _tell("udp" if sock.type == _DATAGRAMS else "connect", port, host)
    elif sock.family == _UNIX and _text(address)[0] != "\0":
        _check("socket", address)


def _may_be_the_agents_own(host: str, port: int) -> bool:
    is_loopback = host.startswith("127.") and not host.startswith(_settings["stand_ins"])
    if not (is_loopback or host in _settings["own_names"]):
        return False
    return not _alone or port in _bound or (port >= _FIRST_EPHEMERAL_PORT and 0 in _bound)


def _binding(arguments: "Arguments") -> None:
    if arguments[0].family in _INTERNET:
        _bound.add(arguments[1][1])


def _spawning(_: "Arguments", depth: int = 2) -> None:
    global _alone, _spawner
    if posix.getpid() != _supervisor:  # whose fork at boot makes the agent's own process
        _alone = False
        _spawner = sys._getframe(depth).f_code


def _starting(arguments: "Arguments") -> None:
    """For `Popen` and `posix_spawn`, whose events begin with the program and its arguments."""
    _spawning(arguments, 3)
    program, words = _text(arguments[0]), arguments[1]
    if program == "/bin/sh" and len(words) > 2 and words[1] == "-c":
        _check_commands(_text(words[2]))
    else:
        _check_program(program)


def _starting_shell(arguments: "Arguments") -> None:
    _spawning(arguments, 3)
    _check_commands(_text(arguments[0]))


def _check_commands(script: str) -> None:
    """The first word of each command in the first line, which cannot be part of a here-document."""
    line = script.strip().partition("\n")[0].replace(">&", ">")
    for quote in "'\"":
        line = "$".join(line.split(quote)[::2])
    for command in line.translate(_SEPARATORS).split("\n"):
        words = [w for w in command.split() if "=" not in w and w not in _BEFORE_A_COMMAND.split()]
        if words and words[0] not in _BUILT_IN.split():
            _check_program(words[0])


def _check_program(program: str, *, only_sought: bool = False) -> None:
    """Report a program that is missing, or the one that a script's first line names."""
    folder, _, name = program.rpartition("/")
    folders = posix.environ.get(b"PATH", b"").split(b":")
    places = [program] if folder else [f"{_text(each)}/{name}" for each in (*folders, "/usr/bin")]
    if found := next((place for place in places if posix.access(place, posix.X_OK)), None):
        if found.startswith(("/usr/", "/bin/")):
            return  # the build has seen to those
        descriptor = posix.open(found, posix.O_RDONLY | posix.O_NONBLOCK)
        try:
            line = _text(posix.read(descriptor, 256)).partition("\n")[0]
        finally:
            posix.close(descriptor)
        words = [word for word in line[2:].split() if word[0] != "-" and word != "/usr/bin/env"]
        if line.startswith("#!") and words and words[0] != program:
            _check_program(words[0])
    elif folder in _BIN_FOLDERS:
        _tell("program", only_sought, name)


def _dying(arguments: "Arguments") -> None:
    """The runner only samples these limits, and would miss a process that dies of one at once."""
    _, kind, error, trace = arguments
    while trace and trace.tb_next:
        trace = trace.tb_next
    no_thread = kind is RuntimeError and error.args == ("can't start new thread",)
    if no_thread or (kind is BlockingIOError and trace.tb_frame.f_code is _spawner):
        _tell("limit", 0, "processes")
    elif kind is OSError and error.errno == _EMFILE:
        # A report takes a descriptor, and only a child can spare one at no cost to the agent.
        if (child := posix.fork()) == 0:
            try:
                posix.closerange(0, 3)
                _tell("limit", 0, "open_files")
            finally:
                posix._exit(0)
        posix.waitpid(child, 0)


_WATCHED: "dict[str, Callable[[Arguments], None]]" = {
    "open": _opening,
    **dict.fromkeys(("os.listdir", "os.scandir", "os.chdir"), _listing),
    "os.mkdir": _making_folder,
    **dict.fromkeys(("os.remove", "os.rmdir"), _changing((0, 1))),
    "os.rename": _changing((0, 2), (1, 3)),
    "os.link": _changing((1, 3)),
    "os.symlink": _changing((1, 2)),
    "os.chmod": _changing((0, 2)),
    "os.truncate": _changing((0, None)),
    "sqlite3.connect": _opening_database,
    "socket.getaddrinfo": _resolving,
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), _reaching),
    "socket.bind": _binding,
    "sys.excepthook": _dying,
    **dict.fromkeys(("os.fork", "os.forkpty"), _spawning),
    **dict.fromkeys(("subprocess.Popen", "os.posix_spawn"), _starting),
    "os.system": _starting_shell,
    "os.exec": lambda arguments: _check_program(_text(arguments[0])),
    "enclave.which": lambda arguments: _check_program(_text(arguments[0]), only_sought=True),
}


def install(settings: "HookSettings") -> None:
    """Start reporting. The build wrote `settings`, and they are measured."""
    global _settings, _readable, _writable, _alone, _supervisor
    _settings = settings
    _readable, _writable = settings["readable"], settings["writable"]
    _alone = sys.orig_argv[-1:] == [settings["first_script"]]
    _supervisor = posix.getpid() if _alone else 0
    sys.addaudithook(_hook)
