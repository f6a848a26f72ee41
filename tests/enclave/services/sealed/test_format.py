"""Sealing and opening on the owner's machine, with files that an attacker may have written."""

import hashlib
import os
import random
import subprocess
import tarfile
import tracemalloc
from contextlib import closing

import pyrage
import pytest

from attest.errors import BadInput, Refused
from enclave.cli.main import main
from enclave.contract.sealed import archive
from enclave.contract.sealed.unpacking import Unpacker
from enclave.owner.keys import OwnerKey
from enclave.owner.opening import unseal
from enclave.owner.orders import Candidate
from enclave.owner.sealing import seal
from tests.enclave.services.sealed.support import (
    archive_of,
    encrypted_for,
    entry,
    members_of,
    new_owner,
    read_tree,
    write_tree,
)
from tests.tools import tool

TREE = {
    "empty": None,
    "patients": None,
    "patients/Zoë Müller.txt": b"diagnosis: confidential",
    "patients/" + "long" * 60: b"",
    "d" * 120: None,
    "d" * 120 + "/line\nbreak": b"x" * 512,
    os.fsdecode(b"latin-\xe9"): random.Random(0).randbytes(200_000),
}
FOLDER = {"type": tarfile.DIRTYPE}


@pytest.fixture
def owner():
    return new_owner()


@pytest.fixture
def sealed(owner, tmp_path):
    seal(write_tree(tmp_path / "plain", TREE), tmp_path / "in.age", owner)
    return tmp_path / "in.age"


def refusal(owner, tmp_path, ciphertext, kind=Refused):
    """Why the file is refused. Nothing may be left, in the folder or beside it."""
    (tmp_path / "bad.age").write_bytes(ciphertext)
    before = read_tree(tmp_path)
    with pytest.raises(kind) as caught:
        unseal(tmp_path / "bad.age", tmp_path / "opened", owner)
    assert read_tree(tmp_path) == before
    return caught.value


def test_a_folder_comes_back_as_it_was(owner, tmp_path):
    plain = write_tree(tmp_path / "plain", TREE | {"run.sh": b"#!/bin/sh"})
    (plain / "run.sh").chmod(0o4755)
    digest = seal(plain, tmp_path / "in.age", owner)
    ciphertext = (tmp_path / "in.age").read_bytes()
    assert digest == hashlib.sha256(ciphertext).hexdigest()
    assert not any(word in ciphertext for word in (b"patients", b"confidential"))
    assert unseal(tmp_path / "in.age", tmp_path / "opened", owner).files == 5
    assert read_tree(tmp_path / "opened") == read_tree(plain)
    assert (tmp_path / "opened/run.sh").stat().st_mode & 0o7777 == 0o700


def test_stock_age_and_tar_open_a_file_and_can_make_one(tmp_path):
    key = tmp_path / "age.key"
    subprocess.run([tool("age-keygen"), "-o", key], check=True, capture_output=True)
    owner = OwnerKey.load(key)
    seal(write_tree(tmp_path / "plain", TREE), tmp_path / "in.age", owner)
    plain = subprocess.check_output([tool("age"), "-d", "-i", key, tmp_path / "in.age"])
    untarred = subprocess.run(["tar", "x"], input=plain, cwd=tmp_path, capture_output=True)
    assert (untarred.returncode, untarred.stderr) == (0, b"")
    assert read_tree(tmp_path / "files") == TREE
    again = [tool("age"), "-r", owner.recipient, "-o", tmp_path / "again.age"]
    subprocess.run(again, input=plain, check=True)
    unseal(tmp_path / "again.age", tmp_path / "opened", owner)
    assert read_tree(tmp_path / "opened") == TREE


def test_a_jobs_key_opens_its_own_file_and_no_other(owner, sealed, tmp_path):
    seal(tmp_path / "plain", tmp_path / "other.age", owner)
    given = Candidate(sealed, owner).accept(None)
    assert given.digest == hashlib.sha256(sealed.read_bytes()).hexdigest()
    readable = members_of(sealed, given.key)
    assert readable["files/patients/Zoë Müller.txt"] == b"diagnosis: confidential"
    assert owner.identities[0].encode() not in readable["sealed.json"]
    with pytest.raises(pyrage.DecryptError, match="No matching keys"):
        members_of(tmp_path / "other.age", given.key)


def test_knowing_the_public_key_is_not_enough_to_pass_for_the_owner(owner, tmp_path):
    forged = encrypted_for(owner, archive_of(new_owner().new_label(), entry("files/a")))
    assert refusal(owner, tmp_path, forged).code == "unknown-sender"
    with pytest.raises(Refused, match="a host can forge"):
        Candidate(tmp_path / "bad.age", owner).accept(None)


def test_only_a_listed_key_opens_a_file(owner, sealed, tmp_path):
    other = new_owner()
    assert refusal(other, tmp_path, sealed.read_bytes()).code == "wrong-key"
    rotated = OwnerKey([*other.identities, *owner.identities])
    assert unseal(sealed, tmp_path / "opened", rotated).files == 4


def test_any_change_to_the_ciphertext_is_refused(owner, sealed, tmp_path):
    whole, chance = sealed.read_bytes(), random.Random(1)
    payload = whole.index(b"\n", whole.index(b"\n--- ") + 1) + 1 + 16
    cuts = [0, 10, payload, payload + 65552, payload + 2 * 65552, len(whole) - 1]
    places = [*chance.sample(range(payload), 12), *chance.sample(range(len(whole)), 12)]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in places]
    for changed in [*(whole[:n] for n in cuts), *flipped, whole + b"\0", whole * 2]:
        assert refusal(owner, tmp_path, changed).code in ("bad-sealed-file", "wrong-key")
    endless = whole[:22] + b"-> X25519 AAAA\n\n" * 10_000 + whole[22:]
    assert "too long" in refusal(owner, tmp_path, endless).cause


@pytest.mark.parametrize(
    ("entries", "why"),
    [
        ([entry("files/../escaped")], "leaves the folder"),
        ([entry("files/a", **FOLDER), entry("files/a/../../escaped")], "leaves the folder"),
        ([entry("/tmp/escaped")], "leaves the folder"),
        ([entry("files//tmp/escaped")], "leaves the folder"),
        ([entry("files/" + "a" * 100 + "\0/b")], "leaves the folder"),
        ([entry("files")], "leaves the folder"),
        ([entry("files/a", type=tarfile.SYMTYPE, linkname="..")], "is a link"),
        ([entry("files/a"), entry("files/b", type=tarfile.LNKTYPE, linkname="files/a")], "a link"),
        *(([entry("files/a", type=bytes([kind]))], "nor a regular file") for kind in b"346SxgK"),
        ([entry("files/a", b"1"), entry("files/a", b"2")], "twice"),
        ([entry("files/a"), entry("files/a/b")], "in no folder"),
        ([entry("files/a/b")], "in no folder"),
        ([entry("files/a", size=2**62)], "claims more than"),
        ([entry("files/a", size=2**30)], "ends too early"),
        ([entry("files/a", size=-512)], "negative size"),
        ([entry("files/" + "a" * 256)], "too long"),
        ([entry("x", type=tarfile.GNUTYPE_LONGNAME, size=2**30)], "a path of more than"),
        ([entry("files" + "/a" * n, **FOLDER) for n in range(1, 66)], "64 deep"),
        ([entry(f"files/{n}") for n in range(200)], "more than 100 entries"),
        ([entry("left-out.json", size=2**30)], "a note of more than"),
        ([entry("left-out.json", b"[" * 100_000)], "not JSON"),
        ([bytes(1024), entry("files/hidden")], "data after its end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_escapes_links_devices_and_bombs_are_refused(owner, tmp_path, monkeypatch, entries, why):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 100)
    hostile = encrypted_for(owner, archive_of(owner.new_label(), entry("files/first"), *entries))
    assert why in refusal(owner, tmp_path, hostile).cause


def test_a_newer_format_is_refused_by_name(owner, tmp_path):
    newer = encrypted_for(owner, archive_of({"format": 2}))
    problem = refusal(owner, tmp_path, newer, BadInput)
    assert "has format 2" in problem.cause
    assert problem.remedy == "Upgrade enclave-runner."


def unpack(folder, data, chance):
    folder.mkdir(parents=True)
    with closing(Unpacker(os.fsencode(folder))) as unpacker:
        while data:
            size = chance.choice([1, 7, 511, 512, 513, 5000])
            unpacker.write(data[:size])
            data = data[size:]
        unpacker.finish()


@pytest.mark.parametrize("seed", range(5))
def test_any_tree_survives_any_cutting_into_pieces(tmp_path, seed):
    chance, tree, folders = random.Random(seed), {}, [""]
    for number in range(30):
        name = "".join(chance.choices("ab .é\\\n-", k=chance.choice([1, 92, 93, 94, 110])))
        path = f"{chance.choice(folders)}{name}{number}"
        size = chance.choice([None, 0, 1, 511, 512, 513])
        tree[path] = None if size is None else chance.randbytes(size)
        folders += [f"{path}/"] * (size is None)
    members = archive.folder_members(os.fsencode(write_tree(tmp_path / "plain", tree)), pytest.fail)
    unpack(tmp_path / "opened", b"".join(archive.pack({"key": ""}, members)), chance)
    assert read_tree(tmp_path / "opened") == tree


def test_no_mutation_crashes_the_unpacker_or_writes_outside(tmp_path):
    chance, outcomes = random.Random(7), set()
    entries = [entry("files/d", **FOLDER), entry("files/d/" + "n" * 120, b"x"), entry("files/e")]
    whole = archive_of({"key": ""}, *entries, entry("left-out.json", b"[]"))
    words = [b"../", b"/", b"\0", b"\xff", b"\x80", b"2", b"5", b"L", b"S", b"777", b"-", b"files/"]
    for number in range(400):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            block = chance.randrange(len(data) // 512) * 512
            place = block + chance.choice(
                [0, 5, 6, 8, 100, 124, 134, 156, 345, chance.randrange(500)]
            )
            word = chance.choice(words)
            data[place : place + len(word)] = word
            if data[block + 257 : block + 262] == b"ustar":  # mend the checksum, to get further
                data[block + 148 : block + 156] = b" " * 8
                data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
        cell = tmp_path / str(number)
        try:
            unpack(cell / "inner", bytes(data), chance)
            outcomes.add("unpacked")
        except archive.Malformed as error:
            outcomes.add(str(error)[-12:])
        assert os.listdir(cell) == ["inner"]
        assert sum(len(content or b"") for content in read_tree(cell).values()) <= len(data)
    assert "unpacked" in outcomes
    assert len(outcomes) > 8
    assert len(os.listdir(tmp_path)) == 400


def test_a_size_shows_only_roughly(owner, tmp_path):
    def length(answer):
        seal(write_tree(tmp_path / "plain", {"answer": answer}), tmp_path / "a.age", owner)
        ciphertext = (tmp_path / "a.age").read_bytes()
        return len(ciphertext) - ciphertext.index(b"\n--- ")  # the header has random filling

    assert length(b"no") == length(b"yes, " * 2000)
    assert length(bytes(1_050_000)) == length(bytes(1_070_000))
    assert all(n <= archive.padded(n) <= n * 1.07 for n in range(2**14, 2**34, 2**24 + 12345))


@pytest.mark.slow
def test_sealing_and_opening_stream(owner, tmp_path):
    with open(write_tree(tmp_path / "plain", {}) / "large", "wb") as file:
        file.truncate(96 * 2**20)
    tracemalloc.start()
    try:
        seal(tmp_path / "plain", tmp_path / "a.age", owner)
        assert unseal(tmp_path / "a.age", tmp_path / "opened", owner).bytes == 96 * 2**20
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "why"),
    [(lambda path: path.symlink_to("/etc/passwd"), "is a link"), (os.mkfifo, "not a regular file")],
)
def test_seal_refuses_what_it_cannot_carry_and_keeps_the_old_file(owner, sealed, make, why):
    before = sealed.read_bytes()
    make(sealed.parent / "plain/zz")
    with pytest.raises(BadInput, match=f"zz.* {why}"):
        seal(sealed.parent / "plain", sealed, owner)
    assert sealed.read_bytes() == before
    assert sorted(os.listdir(sealed.parent)) == ["in.age", "plain"]


def test_a_file_that_shrinks_while_it_is_packed_is_reported(tmp_path):
    plain, told = write_tree(tmp_path, {"log": b"x" * 2000}), []
    members = archive.folder_members(os.fsencode(plain), lambda *both: told.append(both))
    headers = next(members), next(members)
    (plain / "log").write_bytes(b"x")
    assert len(b"".join([*headers, *members])) == 2 * 512 + 2048
    assert told == [(b"log", "changed or failed while it was read, and is not whole")]


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("seal absent", "is not a folder"),
        ("seal plain -o plain/a.age", "inside the folder"),
        ("seal plain -o notes.txt", "exists and is not a sealed file"),
        ("seal plain -o absent/a.age", "Cannot write"),
        ("seal plain --key notes.txt", "not an age key file"),
        ("unseal plain.age -o plain", "plain exists"),
        ("unseal plain.age -o absent/new", "Cannot write"),
        ("unseal absent -o new", "no sealed file"),
        ("unseal plain -o new", "holds no sealed files"),
        ("unseal notes.txt -o new", "not a binary age file"),
        ("unseal plain.age -o new --receipt notes.txt", "needs --job"),
        ("unseal plain.age -o new --dev", "not the output of a run"),
    ],
)
def test_a_slip_gets_advice_and_loses_nothing(tmp_path, monkeypatch, capsys, words, why):
    monkeypatch.chdir(write_tree(tmp_path, {"plain/a": b"1", "notes.txt": b"hunter2"}))
    monkeypatch.setenv("ENCLAVE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["seal", "plain/"]) == 0
    assert "Back it up" in capsys.readouterr().err
    assert (tmp_path / "home/owner/age.key").stat().st_mode & 0o777 == 0o600

    def users_files():
        ours = ("home/leftovers", "home/private-paths")
        return {k: v for k, v in read_tree(tmp_path).items() if not k.startswith(ours)}

    before = users_files()
    assert main(words.split()) in (1, 2)
    said = capsys.readouterr().err
    assert why in said
    assert "hunter2" not in said
    assert users_files() == before
