"""Which of the owner's variables a learning run is given, and which of those are secret.

The choice follows from the project's code before the run starts, so nothing that the agent does
can get it another variable.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from attest.base.files import read_limited
from attest.base.secret_text import MAX_SAVED_BYTES
from attest.errors import BadInput
from enclave.builder.selection import Selection
from enclave.builder.sources import Sources
from enclave.bundle.stage import ENVIRONMENT
from enclave.contract.layout import SECRETS_FOLDER
from enclave.learn import providers
from enclave.learn.redaction import Redactor, is_secret_name, looks_secret
from enclave.manifest import Manifest, values

MAX_SCANNED_BYTES = 2**20  # of each file

_CODE = re.compile(r".*\.(py|toml|ya?ml|sh|[cm]?js|ts)|.*mcp.*\.json")
_NOT_RUN = re.compile(
    r"(^|/)(\.[^/]*|tests?|docs?|node_modules)/|(^|/)(pylock|test_|conftest)[^/]*$"
)
_TEMPLATES = (".env.example", ".env.sample", ".env.template")
# These describe the owner's machine, and would be wrong in the jail.
_OF_THE_MACHINE = re.compile(
    r"(?i)_|(OLD)?PWD|SHELL|SHLVL|LOGNAME|HOSTNAME|TE?MP(DIR)?|LANG(UAGE)?|(COLOR)?TERM|DISPLAY|CI"
    r"|EDITOR|PAGER|VIRTUAL_ENV|\w+_proxy|\w+_CA_(BUNDLE|CERTS)|SSL_CERT_DIR"
    r"|(LC|XDG|SSH|DBUS|CONDA|UV|PIP|POETRY|PYTEST)_\w+"
)
_SETTING_NAME = re.compile(
    r"(?i)(^|_)(MODEL|DEPLOYMENT|PROVIDER|REGION|LOCATION|VERSION|LEVEL|MODE|FORMAT|ENV|ENVIRONMENT"
    r"|URL|BASE|ENDPOINT|HOST|SERVER|PORT|TIMEOUT|TEMPERATURE|RETRIES|DIR|TZ|STAGE|PROJECT|REPO|BRANCH"
    r"|BUCKET)(_NAME|_ID)?$"
)
_ADDRESS_NAME = re.compile(r"(?i)(?!.*WEBHOOK).*_(URL|ENDPOINT|HOST)")
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|0|1")
_COUNT = re.compile(r"(?i)(^|_)(MAX|MIN|NUM)_\w+=[0-9]{1,9}$")
_PLAIN_URL = re.compile(r"https?://[^/?#@\s]+(/(v[0-9]\w{0,6}|api|openai))*/?")


class Variable(NamedTuple):
    """One variable that the run is given. The value of a `file` is that file's contents."""

    name: str
    value: bytes
    kind: Literal["setting", "secret", "file"]
    origin: Literal["option", "code", "provider"]
    why: str  # it is given
    source: Path | None = None  # of a `file`

    def __repr__(self) -> str:
        return f"Variable({self.name})"

    @property
    def secret_name(self) -> str:
        return self.name.lower().replace("_", "-").strip("-")[:63]

    @property
    def file(self) -> str:
        return f"{SECRETS_FOLDER}/{self.secret_name}"


def secrets_among(environment: Mapping[str, str]) -> dict[bytes, str]:
    """The name of each variable that is plainly a secret, by its value, given to the run or not."""
    return {
        os.fsencode(value): name
        for name, value in environment.items()
        if not (_OF_THE_MACHINE.fullmatch(name) or _is_plain(name, value) or value[:1] == "/")
        and (is_secret_name(name) or name in providers.KEYS or re.match(r"\S+://[^/]+@", value))
    }


def choose(
    manifest: Manifest,
    environment: Mapping[str, str],
    added: Iterable[str],
    withheld: Iterable[str],
) -> list[Variable]:
    """The variables that the manifest lacks, and that the project or an option names."""
    wanted: dict[str, tuple[Literal["option", "code", "provider"], str]] = {}
    for name in added:
        if name not in environment or not can_be_given(name):
            # The text is not repeated: it may be NAME=VALUE.
            raise BadInput(
                "--env takes the name of a variable that is set, and that a manifest may have.",
                "Export the variable, and give its name alone.",
            )
        wanted[name] = "option", "--env names it"
    by_upper_case = {name.upper(): name for name in environment}
    implied: dict[str, str] = {}
    for file, text in _code_of(manifest):
        fields = (by_upper_case[each] for each in _fields(text) if each in by_upper_case)
        for name in {*re.findall(r"\w+", text), *fields} & environment.keys():
            if can_be_given(name) and not _OF_THE_MACHINE.fullmatch(name):
                wanted.setdefault(name, ("code", f"{file} names it"))
        for provider in providers.PROVIDERS:
            if re.search(provider.words, text.lower()):
                implied |= dict.fromkeys(provider.variables, f"the project uses {provider.name}")
    for name in implied.keys() & environment.keys():
        wanted.setdefault(name, ("provider", implied[name]))
    taken = {*withheld, *manifest.agent.env, *(secret.env for secret in manifest.secrets)}
    known = Redactor(secrets_among(environment))
    return [
        _variable(name, environment[name], known, *wanted[name])
        for name in sorted(wanted.keys() - taken)
        if environment[name]
    ]


def can_be_given(name: str) -> bool:
    """Whether a manifest could set it, to a value of the owner's."""
    try:
        values.variable(name)
    except BadInput:
        return False
    return name not in ENVIRONMENT and bool(re.fullmatch(r"_*[A-Za-z][A-Za-z0-9_]{0,200}", name))


def worth_mentioning(name: str) -> bool:
    """Whether the owner should hear that the run asked for this variable in vain."""
    return can_be_given(name) and not _OF_THE_MACHINE.fullmatch(name)


def _code_of(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Not data, documents or what git ignores, which anyone may have written to."""
    folder = manifest.folder
    files = [
        (name, path)
        for name, path in Sources(folder, Selection(manifest, {}, ()))
        if path and _CODE.fullmatch(name) and not _NOT_RUN.search(name)
    ]
    others = [folder / name for name in (*_TEMPLATES, "pyproject.toml")] + [manifest.requirements]
    # A link to /proc/self/environ would name every variable.
    own = (path for path in others if path and path.is_file() and folder in path.resolve().parents)
    files += [(path.name, path) for path in own]
    for name, path in files:
        with open(path, "rb") as file:
            yield name, file.read(MAX_SCANNED_BYTES).replace(b"\0", b"").decode("latin-1")


def _fields(text: str) -> set[str]:
    """The variables that a pydantic settings class in this code would read."""
    if "BaseSettings" not in text:
        return set()
    prefixes = re.findall(r"""env_prefix\s*=\s*["'](\w+)""", text)[:8] or [""]
    fields = re.findall(r"(?m)^[ \t]+(\w+)[ \t]*:", text)
    return {(prefix + field).upper() for prefix in prefixes for field in fields}


def _is_plain(name: str, value: str) -> bool:
    if _ADDRESS_NAME.fullmatch(name) and _PLAIN_URL.fullmatch(value):
        return not looks_secret(value)
    is_small = re.fullmatch(r"[0-9.]{1,3}", value) and not is_secret_name(name)
    return bool(is_small or _SWITCH.fullmatch(value) or _COUNT.search(f"{name}={value}"))


def _is_setting(name: str, value: str) -> bool:
    """A value is recorded only if both it and its name are of a harmless kind."""
    if _is_plain(name, value):
        return True
    if is_secret_name(name) or not re.fullmatch(r"[!-~]{1,200}", value):
        return False
    if "://" in value or "@" in value:
        return bool(_PLAIN_URL.fullmatch(value)) and not looks_secret(value)
    return name in providers.SETTINGS or bool(
        _SETTING_NAME.search(name) and not looks_secret(value)
    )


def _variable(
    name: str, value: str, known: Redactor, origin: Literal["option", "code", "provider"], why: str
) -> Variable:
    if _is_setting(name, value) and not known.find(value):
        return Variable(name, value.encode(), "setting", origin, why)
    if is_secret_name(name) and os.path.isfile(value):
        content = read_limited(Path(value), MAX_SAVED_BYTES, f"the file that {name} names")
        return Variable(name, content, "file", origin, why, Path(value).absolute())
    return Variable(name, os.fsencode(value), "secret", origin, why)
