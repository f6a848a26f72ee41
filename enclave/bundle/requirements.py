"""What an agent asks for, reduced to what decides the result. uv reads the files themselves."""

import hashlib
import re
from pathlib import Path

import msgspec

from attest.documents import bounded_loads
from attest.errors import BadInput
from attest.files import read_text

# The guest's one dependency, and the public CA roots. They are locked with the agent's packages.
ALWAYS = ("certifi", "cryptography>=42")
FOR_SEALING = "pyrage>=1.4"

MAX_FILE_BYTES = 4 * 2**20
MAX_FILES = 64

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s#`)]*")
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_WHERE_FROM = re.compile(r"-i|-f|--(index-url|extra-index-url|find-links|no-index|trusted-host)")
_UV_CHOICES = ("sources", "constraint-dependencies", "override-dependencies")


class Requirements(msgspec.Struct, frozen=True):
    files: tuple[Path, ...]  # the one that the manifest names, then those that it includes
    # Unchanged by comments, order, a move to a mirror, or a new password.
    digest: str
    own: tuple[str, ...] = ALWAYS  # what the guest needs


def read_requirements(path: Path | None, *, sealing: bool = False) -> Requirements:
    files: list[Path] = []
    own = (*ALWAYS, FOR_SEALING) if sealing else ALWAYS
    wishes = list(own)
    if path and path.suffix == ".toml":
        files.append(path)
        wishes += _project_wishes(path)
    elif path:
        wishes += _listed_wishes(path, files)
    digest = hashlib.sha256("\n".join(sorted(map(without_credentials, wishes))).encode())
    return Requirements(tuple(files), digest.hexdigest(), own)


def without_credentials(text: str) -> str:
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def _listed_wishes(path: Path, files: list[Path]) -> list[str]:
    if path in files:
        return []
    if len(files) >= MAX_FILES:
        raise BadInput(f"{files[0]} includes more than {MAX_FILES} files.", "Merge some of them.")
    files.append(path)
    wishes = []
    text = read_text(path, MAX_FILE_BYTES, "the requirements")
    for line in re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ").split("\n"):
        wish = " ".join(line.split())
        if include := _INCLUDE.fullmatch(line.strip()):
            name = include[2].strip("'\"")
            if "://" in name:
                raise BadInput(
                    f"{path} includes a file by URL, so a lock cannot tell when it changes.",
                    "Save that file beside the requirements and include it by name.",
                )
            kind = include[1].lstrip("-")[0]
            included = _listed_wishes((path.parent / name).resolve(), files)
            wishes += [f"{kind} {wish}" for wish in included]
        elif wish and not _WHERE_FROM.match(wish):
            wishes.append(wish)
    return wishes


def _project_wishes(path: Path) -> list[str]:
    try:
        document = bounded_loads(read_text(path, MAX_FILE_BYTES, "the requirements"))
        project = document["project"]
        if "dependencies" in project.get("dynamic", ()):
            raise KeyError
        choices = document.get("tool", {}).get("uv", {})
        chosen = {key: choices[key] for key in _UV_CHOICES if key in choices}
        wishes = msgspec.convert(project.get("dependencies", []), list[str])
    except (KeyError, AttributeError, TypeError):
        raise BadInput(
            f"{path} does not list its dependencies under [project].",
            'Write `dependencies = ["..."]` there, or point `requirements` at a requirements.txt.',
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read: {error}.", "Correct the file.") from None
    return [*wishes, msgspec.json.encode(chosen, order="sorted").decode()]
