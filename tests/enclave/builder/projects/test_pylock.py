"""pylock.toml, as pip and uv write it and as the standard allows."""

import subprocess
import sys

import pytest
import tomli_w

from attest.errors import BadInput
from enclave.builder.packages.pins import Target
from enclave.builder.packages.requirements import read_requirements
from tests.enclave.builder.projects.support import (
    LISTS_PACKAGES,
    digest,
    manifest,
    output,
    package,
)
from tests.enclave.builder.support import build, write_files
from tests.support import REPOSITORY


@pytest.mark.slow
def test_pips_lock_gives_the_files(indexes, tmp_path):
    indexes.add("private", "small", "1.0", ["inner"])
    indexes.add_source("private", package(tmp_path / "inner"), "inner")
    indexes.add("public", "small", "1.0")
    folder = manifest(write_files(tmp_path / "agent", {"agent.py": LISTS_PACKAGES}), "agent:main")
    wheels = REPOSITORY / ".cache/wheels"
    words = [
        "-m",
        "pip",
        "lock",
        "-q",
        "--no-cache-dir",
        "-i",
        indexes.url("private"),
        "-f",
        wheels,
    ]
    subprocess.run([sys.executable, *words, "small"], cwd=folder, check=True)
    indexes.add("private", "small", "2.0")
    assert output(folder) == "inner-1.0 small-1.0"
    assert indexes.taken(build(folder, locked=True)) == ["private small 1.0"]

    lock = folder / "pylock.toml"
    right = digest(indexes.folder / "private/small/small-1.0-py3-none-any.whl").partition(":")[2]
    lock.write_text(lock.read_text().replace(right, "0" * 64))
    with pytest.raises(BadInput, match=r"disagrees with .*pylock\.toml about small"):
        build(folder, locked=True)
    with pytest.raises(BadInput, match=r"(?si)hash mismatch.*correct .*pylock\.toml"):
        build(folder)


def entry(name, tag="py3-none-any", **keys):
    wheel = {"url": f"https://a.test/{name}-1-{tag}.whl", "hashes": {"sha256": "a" * 64}}
    return {"name": name, "version": "1", "wheels": [wheel], **keys}


def selected(tmp_path, packages, target=None, **keys):
    document = {"lock-version": "1.0", "created-by": "a test", "packages": packages, **keys}
    (tmp_path / "pylock.prod.toml").write_text(tomli_w.dumps(document))
    project = read_requirements(tmp_path / "pylock.prod.toml", None, target=target or Target())
    return [pin.name for pin in project.pins]


def test_one_lock_serves_several_extras_groups_and_pythons(tmp_path):
    packages = [
        entry("base", marker="'default' in dependency_groups"),
        entry("search", marker="'search' in extras"),
        entry("tool", marker="'tools' in dependency_groups"),
        entry("newer", "cp399-cp399-manylinux1_x86_64", marker="python_version >= '3.99'"),
    ]
    keys = {"extras": ["search"], "dependency-groups": ["tools"], "default-groups": ["default"]}
    assert selected(tmp_path, packages, **keys) == ["base"]
    everything = Target("3.99.0", ("search",), ("tools",))
    assert selected(tmp_path, packages, everything, **keys) == ["base", "search", "tool", "newer"]
    with pytest.raises(BadInput, match=r"(?s)no group named tool\..*`tools`"):
        selected(tmp_path, packages, Target(groups=("tool",)), **keys)


@pytest.mark.parametrize(
    ("packages", "keys", "cause"),
    [
        ([], {"lock-version": "2.0"}, "cannot be used.*2.0"),
        ([], {"environments": ["os_name == 'nt'"]}, "cannot be used.*environment"),
        ([entry("a", "py3-none-win32")], {}, "cannot be used.*wheel"),
        ([entry("a"), entry("a")], {}, "cannot be used"),
        ([{"name": "a"}], {}, "cannot be used"),
        (
            [{"name": "a", "archive": {"url": "https://a.test/a.zip", "hashes": {"sha1": "a"}}}],
            {},
            "SHA-2",
        ),
        (
            [{"name": "a", "vcs": {"type": "git", "url": "https://a.test", "commit-id": "main"}}],
            {},
            "commit",
        ),
        (
            [{"name": "a", "archive": {"url": "a\n-i b", "hashes": {"sha256": "a" * 64}}}],
            {},
            "a URL",
        ),
    ],
)
def test_a_lock_that_cannot_be_obeyed_is_refused(tmp_path, packages, keys, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}.*Write pylock.prod.toml again"):
        selected(tmp_path, packages, **keys)
