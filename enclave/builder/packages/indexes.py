"""Runs uv against one project's indexes."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace

from enclave.builder.packages.gate import Build, Gate
from enclave.builder.packages.pip_settings import added_indexes
from enclave.builder.packages.project import Project, index_option
from enclave.builder.packages.uv import Uv
from enclave.builder.packages.uv_settings import MORE_VARIABLES

COMPILE = ("pip", "compile", "--no-header", "--no-annotate")
INSTALL = ("pip", "install", "--quiet", "--no-deps", "--verify-hashes")
CHECK_INDEX = (
    "Check the requirements, the index's credentials, and that this machine reaches it. If an "
    f"address or a credential helper needs a variable, list its name in {MORE_VARIABLES}."
)


class Indexes:
    """`scratch` is a private folder that lasts as long as the build."""

    def __init__(self, project: Project, uv: Uv, scratch: Path) -> None:
        self.project, self.scratch = project, scratch
        self.uv = replace(uv, environment={**project.variables, **uv.environment})
        self.lines = [*project.locations, *added_indexes(project)]
        if project.last_indexes:  # uv asks its default index last, unless it is named earlier
            words = [*COMPILE, "-", "--offline", "--emit-index-url"]
            default = self.run(words, (), "uv's settings cannot be read", CHECK_INDEX).split()[1]
            self.lines.append(index_option("--extra-index-url", default, "uv's settings"))
            self.lines += project.last_indexes

    def run(
        self,
        words: Sequence[str],
        lines: Iterable[str],
        failure: str,
        remedy: str,
        build: Build | None = None,
    ) -> str:
        """Give uv `lines` of requirements. Without `build`, it takes only wheels."""
        python = str(self.uv.python)
        with Gate(self.new_folder(), python, build) if build else nullcontext() as gate:
            return self.uv.run(words, [*self.lines, *lines], failure, remedy, gate)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def written(self, name: str, lines: Iterable[str]) -> str:
        """The path of a new file, for addresses that must stay off uv's command line."""
        path = self.new_folder() / name
        path.write_text("\n".join(lines), encoding="utf-8")
        return str(path)

    def as_pyproject(
        self, dependencies: Iterable[str], sources: Mapping[str, dict[str, Any]]
    ) -> str:
        """Write a project, since no other file can tie a package to one index."""
        indexes = {index["name"]: index | {"explicit": True} for index in sources.values()}
        settings = {
            "index": [
                {k: v for k, v in each.items() if k != "default"} for each in indexes.values()
            ],
            "sources": {name: {"index": index["name"]} for name, index in sources.items()},
            "workspace": {},  # of its own, so that uv looks for none in the folders above
        }
        metadata = {"name": "enclave-agent", "version": "0", "dependencies": [*dependencies]}
        text = tomli_w.dumps({"project": metadata, "tool": {"uv": settings}})
        return self.written("pyproject.toml", [text])

    def overrides(self, commits: Iterable[str]) -> list[str]:
        """Options under which a locked commit prevails over a branch in the project's file."""
        lines = [*self.project.overrides, *commits]
        return ["--overrides", self.written("overrides.txt", lines)] if lines else []


def hash_options(hashes: Iterable[str]) -> str:
    """The end of a line of requirements that allows only these files."""
    return "".join(f" --hash={digest}" for digest in hashes)
