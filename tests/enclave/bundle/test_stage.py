"""A run gets the measurement of the bytes that it starts from, whatever the bundle claims."""

import hashlib
import io
import os
import random
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from attest.errors import BadInput
from enclave.bundle import archive, index
from enclave.bundle import stage as staging
from enclave.bundle.read import hash_bundle
from enclave.bundle.stage import stage
from enclave.config import Agent, Folder
from tests.enclave.builder.support import tiny_bundle


@pytest.fixture(autouse=True)
def stages(tmp_path, monkeypatch):
    monkeypatch.setenv("ENCLAVE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "stages"


@pytest.fixture
def bundle(tmp_path):
    return tiny_bundle(tmp_path / "a.bundle")


def staged_once(path):
    with stage(path) as staged:
        return staged


def overwrite(path, old, new):
    """Change bytes in place, leaving the size and the modification time as they were."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(file.read().index(old))
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_measurement_is_the_digest_of_the_index(bundle):
    stored = subprocess.check_output(["tar", "-xOf", bundle, index.INDEX_MEMBER])
    assert staged_once(bundle).digest == hashlib.sha256(stored).hexdigest()


def test_a_later_run_reads_no_byte_of_the_bundle(bundle, monkeypatch):
    first = staged_once(bundle)
    monkeypatch.setattr(archive, "_reading", None)
    assert staged_once(bundle) == first


def test_an_equal_bundle_shares_the_copy(bundle, tmp_path):
    first, second = staged_once(bundle), staged_once(tiny_bundle(tmp_path / "b.bundle"))
    assert (second.digest, second.root, second.seal) == (first.digest, first.root, first.seal)


@pytest.mark.parametrize(
    ("old", "new", "altered"),
    [(b"print(1)", b"print(2)", "/app/agent.py"), (b'"644"', b'"755"', "/app/agent.py")],
    ids=["in a file", "in the index"],
)
def test_a_changed_byte_changes_the_measurement(bundle, old, new, altered):
    first = staged_once(bundle)
    overwrite(bundle, old, new)
    second, read = staged_once(bundle), hash_bundle(bundle)
    assert first.digest != second.digest == read.digest
    assert read.altered == (altered,)
    assert (second.root / "app/agent.py").read_bytes() in bundle.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda app: overwrite(app / "agent.py", b"1", b"2"),
        lambda app: (app / "agent.py").unlink(),
        lambda app: (app / "agent.py").chmod(0o755),
        lambda app: (app / "json.py").touch(),
        lambda app: (app.parent / "planted").mkdir(),
        lambda app: (app.parent.parent / "seal").write_text("{"),
    ],
)
def test_a_changed_copy_is_not_used_again(bundle, damage):
    first = staged_once(bundle)
    damage(first.root / "app")
    second = staged_once(bundle)
    assert second.digest == first.digest
    assert second.root != first.root
    assert (second.root / "app/agent.py").read_text() == "print(1)"


def test_many_threads_and_processes_share_one_copy(bundle, stages):
    code = "import sys, enclave.bundle.stage as s\nwith s.stage(sys.argv[1]) as b: print(b.root)"
    children = [
        subprocess.Popen([sys.executable, "-c", code, bundle], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    with ThreadPoolExecutor(20) as pool:
        roots = {str(staged.root) for staged in pool.map(staged_once, [bundle] * 20)}
    assert len(roots | {child.communicate()[0].strip() for child in children}) == 1
    assert len(os.listdir(stages)) == 1


def test_old_copies_are_collected_unless_in_use(bundle, tmp_path, stages, monkeypatch):
    monkeypatch.setattr(staging, "MAX_IDLE_COPIES", 1)
    with stage(bundle) as held:
        (stages / "partial.left-by-a-crash").mkdir()
        others = [
            staged_once(tiny_bundle(tmp_path / "b.bundle", {"/app/agent.py": b"%d" % number}))
            for number in range(3)
        ]
        assert set(stages.iterdir()) == {held.root.parent, others[-1].root.parent}


def member(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT)


SPARSE = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2**34)}
HOSTILE = {
    "parent": (member("root/../../escaped"), "not a plain path"),
    "absolute": (member("/escaped"), "outside the bundle's tree"),
    "doubled slash": (member("root//escaped"), "not a plain path"),
    "symlink": (member("root/app/link", tarfile.SYMTYPE, linkname=".."), "is a link"),
    "hard link": (member("root/app/link", tarfile.LNKTYPE, linkname="escaped"), "is a link"),
    "pipe": (member("root/app/pipe", tarfile.FIFOTYPE), "a device"),
    "sparse": (member("root/app/hole", pax_headers=SPARSE), "sparse file"),
    "twice": (member("root/app/agent.py"), "occurs twice"),
    "file as folder": (member("root/app/agent.py/x"), "both a file and a folder"),
    "folder as file": (member("root/app"), "occurs twice"),
    "over the jail's": (member("root/proc/self"), "the jail provides"),
    "deep": (member("root" + "/a" * 100), "too long or too deep"),
    "long name": (member("root/" + "a" * 300), "too long or too deep"),
    "huge": (member("root/app/big", size=2**40), "larger than 32 GiB"),
    "short": (member("root/app/big", size=2**20), "cut short"),
    "huge header": (member("root/app/x", pax_headers={"comment": "x" * 10**5}), "too large"),
    "bad header": (b"x" * 512, "damaged"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused_and_leaves_nothing(bundle, tmp_path, stages, name):
    addition, cause = HOSTILE[name]
    bundle.write_bytes(bundle.read_bytes().removesuffix(archive.END) + addition + archive.END)
    with pytest.raises(BadInput, match=cause):
        staged_once(bundle)
    assert os.listdir(stages) == []
    assert not list(tmp_path.rglob("escaped"))


def test_other_files_are_refused_by_name(bundle, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    with tarfile.open(tmp_path / "compressed", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo(index.INDEX_MEMBER), io.BytesIO())
    overwrite(bundle, b'"format":1', b'"format":2')
    causes = {
        "a.bundle": "has bundle format 2; this release reads 1",
        "pipe": "is not a file",
        "absent": "No such file",
        "empty": "not a usable bundle",
        "compressed": "not a usable bundle",
    }
    for name, cause in causes.items():
        with pytest.raises(BadInput, match=cause):
            staged_once(tmp_path / name)


def test_no_damage_passes_for_the_original_with_other_contents(bundle):
    chance, data, original = random.Random(4), bundle.read_bytes(), hash_bundle(bundle)
    outcomes = set()
    for _ in range(400):
        damaged = bytearray(data[: chance.choice([len(data)] * 9 + [chance.randrange(1, 4000)])])
        damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
        bundle.write_bytes(damaged)
        try:
            read = hash_bundle(bundle)
        except BadInput:
            outcomes.add("refused")
        else:
            same = read.digest == original.digest
            assert read == original if same else read.altered  # only padding is free to change
            outcomes.add(same)
    assert outcomes == {"refused", True, False}


def test_staging_imports_nothing_heavy():
    code = "import sys, enclave.bundle.stage; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tarfile", "elftools", "cryptography", "enclave.manifest"} & set(loaded)


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": Agent("/tmp/planted", "agent.py")},
        {"agent": Agent("..", "agent.py")},
        {"files": [Folder("/in/../../root", "read")]},
        {"files": [Folder("", "read")]},
    ],
)
def test_no_name_in_a_configuration_can_lead_out_of_its_folder(tmp_path, settings):
    """--dev looks a build up by the agent's name, and Gramine leaves a host's folder unverified."""
    with pytest.raises(BadInput, match=r"configuration cannot be read.*not a plain"):
        hash_bundle(tiny_bundle(tmp_path / "forged.bundle", **settings))
