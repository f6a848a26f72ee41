"""The parts of a pyproject.toml that a build reads."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from attest.base.documents import did_you_mean, load_toml
from attest.errors import BadInput
from enclave.builder.packages.pins import Target
from enclave.builder.packages.project import shaped

PYPROJECT = "pyproject.toml"
MAX_FILE_BYTES = 4 * 2**20

# Settings that tell a backend where the code is: a table of [tool], and a key in it.
_LAYOUT_SETTINGS = (
    *(("setuptools", key) for key in ("packages", "package-dir", "py-modules")),
    *(("hatch", "build"), ("flit", "module"), ("pdm", "build"), ("uv", "build-backend")),
    *(("poetry", "packages"), ("maturin", "module-name")),
)


class Metadata(msgspec.Struct, rename="kebab"):
    """The [project] table."""

    name: str = ""
    dependencies: list[str] | None = None
    optional_dependencies: dict[str, list[str]] = {}
    dynamic: list[str] = []
    requires_python: str = ""
    scripts: dict[str, str] = {}


class BuildSystem(msgspec.Struct, rename="kebab"):
    """The [build-system] table, with the defaults that installers give it."""

    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools>=40.8.0"])
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: list[str] = []


class _Workspace(msgspec.Struct):
    members: list[str] = []
    exclude: list[str] = []


class UvSettings(msgspec.Struct, rename="kebab"):
    """The [tool.uv] table."""

    package: bool | None = None
    workspace: _Workspace | None = None
    sources: dict[str, dict[str, Any] | list[dict[str, Any]]] = {}
    index: list[dict[str, Any]] = []
    override_dependencies: list[Any] = []
    exclude_dependencies: list[Any] = []
    dev_dependencies: list[str] = []
    build_constraint_dependencies: list[Any] = []
    extra_build_dependencies: dict[str, list[str | dict[str, Any]]] = {}


class _Tools(msgspec.Struct):
    uv: UvSettings = msgspec.field(default_factory=UvSettings)
    poetry: dict[str, Any] = {}


class _Document(msgspec.Struct, rename="kebab"):
    project: Metadata | None = None
    build_system: BuildSystem | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _Tools = msgspec.field(default_factory=_Tools)


class Pyproject:
    """The file at `path`. One that does not exist reads as an empty one."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        raw = load_toml(path, MAX_FILE_BYTES, "the project") if os.path.lexists(path) else {}
        document = shaped(raw, _Document, path, "Correct the file.")
        self.has_metadata = document.project is not None
        self.metadata = document.project or Metadata()
        self.build_system = document.build_system
        self.uv, self.poetry = document.tool.uv, document.tool.poetry
        self.tools: dict[str, Any] = raw.get("tool", {})
        self.groups = {str(canonicalize_name(k)): v for k, v in document.dependency_groups.items()}
        if self.uv.dev_dependencies:
            self.groups["dev"] = [*self.groups.get("dev", ()), *self.uv.dev_dependencies]
        optional = self.metadata.optional_dependencies
        self.extras = {str(canonicalize_name(name)): optional[name] for name in optional}
        self.name = str(canonicalize_name(self.metadata.name or str(self.poetry.get("name", ""))))

    @property
    def scripts(self) -> dict[str, str]:
        """Each console script's `module:function`, by its name."""
        older = self.poetry.get("scripts")
        given = {**(older if isinstance(older, dict) else {}), **self.metadata.scripts}
        return {
            name: each.replace(" ", "") for name, each in given.items() if isinstance(each, str)
        }

    @property
    def is_virtual(self) -> bool:
        """Whether it says that it is only a list of dependencies."""
        return self.uv.package is False or self.poetry.get("package-mode") is False

    @property
    def has_dynamic_dependencies(self) -> bool:
        """Whether only its build backend can tell them."""
        if self.poetry.get("dependencies"):
            return False
        if self.has_metadata:
            return "dependencies" in self.metadata.dynamic
        return any((self.folder / name).is_file() for name in ("setup.py", "setup.cfg")) and (
            self.build_system is not None or (self.folder / "setup.py").is_file()
        )

    @property
    def is_installed(self) -> bool:
        """Whether it is a package. `poetry init` gives a backend even to a folder of scripts."""
        has_backend = self.build_system or self.uv.package or (self.folder / "setup.py").is_file()
        if self.is_virtual or not (has_backend or self.poetry.get("name")):
            return False
        module = self.name.replace("-", "_") or "src"
        tables = ((self.tools.get(tool), key) for tool, key in _LAYOUT_SETTINGS)
        return (
            bool(self.scripts or self.has_dynamic_dependencies)
            or any((self.folder / name).exists() for name in ("src", module, f"{module}.py"))
            or any(isinstance(table, dict) and key in table for table, key in tables)
        )

    def members(self) -> list[Path]:
        """The folders of the other projects in the uv workspace of which this is the root."""
        if not (workspace := self.uv.workspace):
            return []

        def matches(patterns: list[str]) -> set[Path]:
            import glob

            found = (name for each in patterns for name in glob.glob(each, root_dir=self.folder))
            return {(self.folder / name).resolve() for name in found}

        folders = matches(workspace.members) - matches(workspace.exclude) - {self.folder}
        return sorted(folder for folder in folders if (folder / PYPROJECT).is_file())

    def workspace_root(self) -> "Pyproject":
        """The root of its uv workspace, which is itself if it is no member of one."""
        for folder in self.folder.parents if self.has_metadata and not self.uv.workspace else ():
            if os.path.isfile(folder / PYPROJECT):
                above = Pyproject(folder / PYPROJECT)
                return above if self.folder in above.members() else self
        return self

    def dependencies(self, target: Target) -> list[str]:
        """Those under [project] and [dependency-groups], for the target's extras and groups."""
        chosen = [f"{self.name}[{','.join(target.extras)}]"] if target.extras and self.name else []
        groups: list[str | dict[str, str]] = [{"include-group": name} for name in target.groups]
        return [*(self.metadata.dependencies or ()), *self._expanded([*chosen, *groups], set())]

    def _expanded(self, items: list[Any], seen: set[tuple[str, str]]) -> Iterator[str]:
        """Replace each included group, and each extra of this project, with what it lists."""
        for item in items:
            if isinstance(item, dict):
                inner = {("group", str(canonicalize_name(item.get("include-group", ""))))}
            elif (own := self.requirement(item)).name == self.name and not own.marker:
                inner = {("extra", str(canonicalize_name(name))) for name in own.extras}
            else:
                yield from [item] if own.name != self.name else []
                continue
            for kind, name in sorted(inner - seen):
                seen.add((kind, name))
                lists = self.groups if kind == "group" else self.extras
                yield from self._expanded(list(lists.get(name, ())), seen)

    def requirement(self, text: str) -> Requirement:
        """Parse one of its dependencies. The name is made canonical."""
        try:
            parsed = Requirement(text)
        except InvalidRequirement as error:
            cause = str(error).partition("\n")[0]
            raise BadInput(
                f"A dependency of {self.path} is malformed: {cause}.", "Correct it."
            ) from None
        parsed.name = canonicalize_name(parsed.name)
        return parsed


def require_known(path: Path, target: Target, extras: list[str], groups: list[str]) -> None:
    """Refuse an extra or a group of the manifest's that the file at `path` does not define."""
    for kind, wanted, known in (("extra", target.extras, extras), ("group", target.groups, groups)):
        names = [str(canonicalize_name(name)) for name in known]
        for name in wanted:
            if name not in names:
                remedy = did_you_mean(name, names) if names else f"Remove it from `{kind}s`."
                raise BadInput(f"{path} has no {kind} named {name}.", remedy)
