"""Projects that the real Poetry has locked, in its older and its newer style."""

import pytest
import tomli_w

from attest.errors import BadInput
from enclave.builder.packages.ranges import poetry_ranges
from tests.enclave.builder.projects.support import (
    LISTS_PACKAGES,
    PASSWORD,
    manifest,
    output,
    package,
    poetry,
)
from tests.enclave.builder.support import build, write_files

SYSTEM = {"requires": ["poetry-core"], "build-backend": "poetry.core.masonry.api"}


def older(folder, dependencies, **keys):
    """With no [project] table."""
    name = folder.name
    table = {"name": name, "version": "1.0", "scripts": {f"{name}-list": f"{name}:main"}, **keys}
    table["dependencies"] = {"python": "^3.11", **dependencies}
    text = tomli_w.dumps({"tool": {"poetry": table}, "build-system": SYSTEM})
    return write_files(folder, {"pyproject.toml": text, f"src/{name}/__init__.py": LISTS_PACKAGES})


@pytest.fixture
def sources(indexes, monkeypatch):
    monkeypatch.setenv("POETRY_HTTP_BASIC_OURS_USERNAME", "me")
    monkeypatch.setenv("POETRY_HTTP_BASIC_OURS_PASSWORD", PASSWORD)
    for name in ("small", "inner", "tool", "linter", "windows", "more"):
        indexes.add("public", name, "1.0")
    indexes.add("guarded", "small", "0.5", ["more; extra == 'more'"])
    return [
        {"name": "mirror", "url": indexes.url("public")},
        {"name": "ours", "url": indexes.url("guarded"), "priority": "explicit"},
    ]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["older", "newer"])
def test_a_project_with_every_kind_of_dependency(indexes, sources, tmp_path, style):
    url = indexes.add_repository(package(tmp_path / "remote"))
    older(tmp_path / "deep", {})
    older(tmp_path / "shared", {"deep": {"path": "../deep"}})
    placed = {"shared": {"path": "../shared", "develop": True}, "remote": {"git": url}}
    groups = {"dev": {"dependencies": {"linter": "*"}}, "tools": {"dependencies": {"tool": "~1.0"}}}
    if style == "older":
        listed = {"small": {"version": "^0.5 || ^3", "source": "ours", "extras": ["more"]}}
        listed |= {"inner": {"version": "^1", "optional": True}}
        listed |= {"windows": {"version": "1.0", "platform": "win32"}}
        keys = {"extras": {"search": ["inner"]}, "group": groups, "source": sources}
        folder = older(tmp_path / "triage", listed | placed, **keys)
    else:
        table = {"dependencies": {"small": {"source": "ours"}, **placed}, "source": sources}
        folder = package(
            tmp_path / "triage",
            ["small[more] (<1)", "shared", "remote", "windows; os_name == 'nt'"],
            "poetry-core",
            project={
                "optional-dependencies": {"search": ["inner"]},
                "requires-python": ">=3.11,<4",
            },
            tool={"poetry": table | {"group": groups}},
        )
    poetry(folder, "lock")
    for name in ("inner", "more"):
        indexes.add("public", name, "1.1")
    indexes.add_repository(package(tmp_path / "remote", project={"version": "2.0"}))

    main = "more-1.0 remote-1.0 shared-1.0 small-0.5"
    assert output(manifest(folder)) == f"deep-1.0 {main} triage-1.0"
    manifest(folder, extras=["search"], groups=["tools"])
    with pytest.raises(BadInput, match="was written for other requirements"):
        build(folder, locked=True)
    assert output(folder) == f"deep-1.0 inner-1.0 {main} tool-1.0 triage-1.0"


@pytest.mark.slow
def test_a_folder_of_scripts_is_not_installed_and_its_lock_must_be_current(sources, tmp_path):
    def write(dependencies):
        table = {"name": "scripts", "version": "1", "source": sources, "dependencies": dependencies}
        text = tomli_w.dumps({"tool": {"poetry": table}, "build-system": SYSTEM})
        files = {"pyproject.toml": text, "agent.py": LISTS_PACKAGES}
        return manifest(write_files(tmp_path / "scripts", files), "agent:main")

    poetry(write({"python": "^3.11", "inner": "^1"}), "lock")
    assert output(tmp_path / "scripts") == "inner-1.0"
    for changed in ({"inner": "^2"}, {"inner": "^1", "tool": "*"}):
        with pytest.raises(BadInput, match="Run `poetry lock`"):
            build(write(changed))


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("^1.2.3", "1.2.3 1.9", "1.2.2 2.0"),
        ("^0.2.3", "0.2.9", "0.3"),
        ("^0.0.3", "0.0.3", "0.0.4"),
        ("^0", "0.9", "1"),
        ("^2.0b1", "2.0b2 2.5", "3"),
        ("~1.2.3", "1.2.9", "1.3"),
        ("~1", "1.9", "2"),
        ("~=1.2", "1.9", "2"),
        ("1.2.*", "1.2.7", "1.3"),
        ("1.2", "1.2.0", "1.2.1"),
        (">= 1.2 < 2, != 1.5", "1.4", "1.5 2"),
        ("~2.7 || ^3.11", "2.7.1 3.12", "3.10"),
        ("*", "0 99", ""),
    ],
)
def test_poetrys_ranges(text, inside, outside):
    ranges = poetry_ranges(text, "a file")
    versions = [*inside.split(), *outside.split()]
    assert [v for v in versions if any(each.contains(v, True) for each in ranges)] == inside.split()
