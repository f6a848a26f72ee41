"""The projects in the owner's own folders: the agent's, its workspace's, and path dependencies."""

import hashlib
from pathlib import Path

import msgspec

from enclave.builder.packages.project import Project
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.uv import without_credentials
from enclave.builder.selection import Selection
from enclave.builder.wheels import archive
from enclave.builder.wheels.builder import Wheel, WheelBuilder
from enclave.builder.wheels.trees import local_tree


class LocalProjects:
    """Builds each at most once, from the files that `selection` lets into a bundle."""

    def __init__(self, project: Project, builder: WheelBuilder, selection: Selection) -> None:
        self._project, self._builder, self._selection = project, builder, selection
        self._wheels: dict[Path, Wheel] = {}

    def wheel(self, folder: Path) -> Wheel:
        if folder not in self._wheels:
            tree = local_tree(folder, self._selection, self._project.files)
            wheel = self._wheels[folder] = self._builder.wheel(tree)
            shipped = {Path(name).name for name in archive.names(wheel.path)}
            self._selection.taken_in |= {f for f in tree.files.values() if f and f.name in shipped}
        return self._wheels[folder]

    def is_installed(self, folder: Path) -> bool:
        """A virtual project gives only its dependencies."""
        is_listed = folder in self._project.virtual and folder != self._project.itself
        return not (is_listed or Pyproject(folder / PYPROJECT).is_virtual)

    def digest(self, folder: Path) -> str:
        """Changes with its dependencies or their sources, and not with its code."""
        pyproject = Pyproject(folder / PYPROJECT)
        stated: list[object] = [pyproject.metadata.dependencies, pyproject.extras]
        stated += [pyproject.uv.sources, pyproject.poetry.get("dependencies")]
        is_dynamic = pyproject.has_dynamic_dependencies
        if (is_dynamic or "optional-dependencies" in pyproject.metadata.dynamic) and (
            self.is_installed(folder)
        ):
            stated += archive.requirements(self.wheel(folder).path)
        text = without_credentials(
            msgspec.json.format(msgspec.json.encode(stated, order="sorted")).decode()
        )
        return hashlib.sha256(text.encode()).hexdigest()
