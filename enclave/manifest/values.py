"""The manifest's single values, each from how it is typed to its canonical form."""

import re
from functools import partial
from pathlib import PurePosixPath

from attest.base.documents import SIZE, Scalar, parse_size, shown
from attest.base.net.hosts import as_address, canonical_host
from attest.base.net.urls import parse_url
from attest.errors import BadInput
from enclave.contract.layout import AGENT_FOLDER, SECRETS_FOLDER

BUNDLE_FOLDERS = (
    *("/usr", "/lib", "/lib64", "/bin", "/etc", "/enclave", "/gramine"),
    *("/proc", "/sys", "/dev", "/run", "/tmp"),  # noqa: S108 - the jail's own
)
MIN_MEMORY = 16 << 20
MAX_ROOM_OUTPUT = 4 << 20
MIN_DISK = 1 << 20
MIN_ENCLAVE_SIZE = 256 << 20
MAX_FILE_NAME = 255

# These choose the code that a process loads, and act before the guest has attested.
_STEERING_PREFIXES = ("LD_", "PYTHON", "_PYTHON", "__PYVENV", "OPENSSL_", "GLIBC_", "ENCLAVE_")
_STEERING_NAMES = ("GCONV_PATH", "LOCPATH", "NLSPATH", "SSLKEYLOGFILE")
HARMLESS_PYTHON_VARIABLES = (
    "PYTHONASYNCIODEBUG",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONFAULTHANDLER",
    "PYTHONHASHSEED",
    "PYTHONIOENCODING",
    "PYTHONUNBUFFERED",
    "PYTHONUTF8",
)
_SCHEME_PORTS = {"https": 443, "wss": 443, "http": 80, "ws": 80, "postgres": 5432}
_SCHEME_PORTS |= {"postgresql": 5432, "mysql": 3306, "redis": 6379, "rediss": 6379}


def entry(typed: str) -> str:
    """A relative path to a .py file, a module, `module:function`, or a console script."""
    if typed.endswith(".py"):
        path = _plain_path(typed)
        if path.is_absolute():
            raise BadInput(
                f"{shown(typed)} is an absolute path.", "Write it relative to the manifest."
            )
        return str(path)
    is_import = all(part.isidentifier() for part in typed.replace(":", ".", 1).split("."))
    if not (is_import or re.fullmatch(r"\w[\w.-]*", typed)):
        raise BadInput(
            f"{shown(typed)} is neither a .py file nor a module, a function or a console script.",
            'Write "agent.py", "package.module", "package.module:function" or "my-script", and put '
            "any arguments in `args`.",
        )
    return typed


def variable(name: str) -> str:
    """A variable's name, unless it would change which code is loaded."""
    steers = name.startswith(_STEERING_PREFIXES) or name in _STEERING_NAMES
    if steers and name not in HARMLESS_PYTHON_VARIABLES:
        raise BadInput(
            f"{name} would steer the loader, the interpreter or the guest.",
            "Remove it. The bundle decides which code is loaded.",
        )
    return name


def guest_folder(typed: str) -> str:
    """An absolute path that is clear of the bundle's own folders."""
    path = _plain_path(typed)
    if not path.is_absolute():
        raise BadInput(
            f"{shown(typed)} is not an absolute path.",
            'Write it as the agent sees it, like "/data". The folder on your machine is `from`.',
        )
    if "=" in typed:
        raise BadInput(f"{shown(typed)} holds `=`, which --mount cannot take.", "Rename it.")
    if str(path) in ("/", AGENT_FOLDER) or any(map(path.is_relative_to, BUNDLE_FOLDERS)):
        raise BadInput(
            f"{shown(typed)} collides with the bundle's own folders.",
            f'Use a new folder like "/data", or one below {AGENT_FOLDER}.',
        )
    return str(path)


def secret_file(typed: str) -> str:
    """A path below the folder for secrets."""
    path = _plain_path(typed)
    if PurePosixPath(SECRETS_FOLDER) not in path.parents:
        raise BadInput(
            f"{shown(typed)} is not below {SECRETS_FOLDER}, the folder that stays in memory.",
            f"Write {shown(f'{SECRETS_FOLDER}/{path.name}')}.",
        )
    return str(path)


def _plain_path(typed: str) -> PurePosixPath:
    path = PurePosixPath(re.sub("^/+", "/", typed))
    if ".." in path.parts or not typed.isprintable() or typed != typed.strip():
        raise BadInput(
            f"{shown(typed)} holds `..`, a control character, or a space at one end.",
            "Write a plain path.",
        )
    if any(len(part.encode()) > MAX_FILE_NAME for part in path.parts):
        raise BadInput(f"{shown(typed)} has a name over {MAX_FILE_NAME} bytes.", "Shorten it.")
    return path


def host(typed: str) -> str:
    """A host name, an IP address, or `*.` and a domain."""
    written = typed.strip()
    if re.fullmatch(r"[0-9a-fA-F:.]+/[0-9]+", written):
        raise BadInput(f"{shown(typed)} is a range of addresses.", "List each address.")
    if "/" in written or "@" in written or re.fullmatch(r"(\[.*\]|[^:]+):[0-9]+", written):
        # The value is not repeated, because a URL can hold a password.
        remedy = _advice_for_url(written)
        raise BadInput("This is a URL or has a port, but must be a host alone.", remedy)
    if "*" not in written:
        return canonical_host(written)
    suffix = written.removeprefix("*.")
    if "*" in suffix or "." not in (suffix := canonical_host(suffix)) or as_address(suffix):
        raise BadInput(
            f"{shown(typed)} is not a usable wildcard.",
            'Put one `*.` before a domain of two labels or more, like "*.example.com".',
        )
    return f"*.{suffix}"


def _advice_for_url(typed: str) -> str:
    scheme, _, rest = typed.partition("://") if "://" in typed else ("https", "", typed)
    server = re.split("[/?#]", rest.removeprefix("//"))[0].rpartition("@")[2]
    star = "*." if server.startswith("*.") else ""
    try:
        url = parse_url(server.removeprefix(star), "The host")
    except BadInput:
        return 'Write host = "api.example.com" and port = 443.'
    port = url.port if re.search(":[0-9]+$", server) else _SCHEME_PORTS.get(scheme.lower())
    return f'Write host = "{star}{url.host}" and ' + (f"port = {port}." if port else "its port.")


def _enclave_size(typed: str | int) -> int:
    size = parse_size(typed)
    if size < MIN_ENCLAVE_SIZE or size & (size - 1):
        enough = max(MIN_ENCLAVE_SIZE, 1 << (size - 1).bit_length())
        raise BadInput(
            f"An enclave's size is a power of two, from {MIN_ENCLAVE_SIZE >> 20}MiB up.",
            f'Write "{enough >> 20}MiB".',
        )
    return size


def _room_output(typed: str | int) -> int:
    if (size := parse_size(typed)) > MAX_ROOM_OUTPUT:
        raise BadInput(
            f"{size:,} bytes is more than a room can return.",
            f"Give at most {MAX_ROOM_OUTPUT >> 20}MiB.",
        )
    return size


def _size_from(least: int, purpose: str, typed: str | int) -> int:
    if (size := parse_size(typed)) < least:
        raise BadInput(
            f"{size:,} bytes is too little {purpose}.",
            f'Give at least {least >> 20}MiB, with its unit, like "512MiB".',
        )
    return size


_size = partial(Scalar, (str, int), schema=SIZE.schema())
ENCLAVE_SIZE = _size(_enclave_size)
ROOM_OUTPUT = _size(_room_output)
MEMORY = _size(partial(_size_from, MIN_MEMORY, "for Python to start"))
DISK = _size(partial(_size_from, MIN_DISK, "for the secrets and a few temporary files"))
