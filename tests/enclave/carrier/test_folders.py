"""Folders on their way into a VM and back."""

import errno
import io
import mmap
import os
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import msgspec
import pytest

from attest.base.files import opened
from enclave.bundle.stage import CLOCK_TICK_NS
from enclave.carrier.folders import MAX_DEPTH, Receiver, Sender, stays_inside
from enclave.carrier.messages import sized


class Copy:
    def __init__(self, folder, source):
        self.source, self.target = folder / "source", folder / "target"
        self.target.mkdir()
        self._sent = io.BytesIO()
        self.sender = Sender(source, self._sent)

    def records(self, last=False):
        self.sender.send_changes(last=last)
        self.sender.finish()
        records = self._sent.getvalue()
        self._sent.seek(0)
        self._sent.truncate()
        return records

    def apply(self, records=None, most_bytes=2**30, most_names=1000):
        with opened(self.target, os.O_RDONLY) as folder:
            stream = io.BytesIO(self.records() if records is None else records)
            Receiver(folder, stream, most_bytes, most_names).receive()


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "source").mkdir()
    with opened(tmp_path / "source", os.O_RDONLY) as source:
        yield Copy(tmp_path, source)


def contents(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        state = path.stat()
        return state.st_mode, path.is_file() and (path.read_bytes(), state.st_mtime_ns)

    return {path.relative_to(folder): content(path) for path in folder.rglob("*")}


def records(*items):
    encoded = (each if isinstance(each, bytes) else msgspec.msgpack.encode(each) for each in items)
    return b"".join(map(sized, encoded))


def test_after_any_changes_the_copy_is_the_same(copy):
    chance = random.Random(3)
    for _ in range(40):
        for _ in range(4):
            path = copy.source.joinpath(
                *chance.choices(["a", "b", "\udcff"], k=chance.randint(1, 3))
            )
            if any(each.is_symlink() for each in path.parents if copy.source in each.parents):
                continue
            with suppress(OSError):
                if chance.random() < 0.5 or path.is_symlink():
                    shutil.rmtree(
                        path
                    ) if path.is_dir() and not path.is_symlink() else path.unlink()
            with suppress(OSError):
                match chance.randrange(4):
                    case 0:
                        path.mkdir(0o750, parents=True)
                    case 1:
                        path.symlink_to("nowhere")
                    case 2:
                        path.write_bytes(chance.randbytes(chance.choice([0, 5, 300_000])))
                        path.chmod(chance.choice([0o600, 0o755]))
        copy.apply()
        assert contents(copy.target) == contents(copy.source)


def test_only_changes_go_back_so_another_runs_files_stay(copy):
    for name in ("old/kept", "old/gone", "same"):
        (copy.source / name).parent.mkdir(exist_ok=True)
        (copy.source / name).write_text("first")
    shutil.copytree(copy.source, copy.target, dirs_exist_ok=True)
    copy.sender.skip_present()
    (copy.target / "same").write_text("by another run")
    (copy.target / "old" / "new").write_text("by another run")
    (copy.target / "old" / "gone").unlink()
    shutil.rmtree(copy.source / "old")
    copy.apply()
    files = {path.name: path.read_text() for path in copy.target.rglob("*") if path.is_file()}
    assert files == {"same": "by another run", "new": "by another run"}


@pytest.mark.parametrize("is_the_hosts", [True, False])
def test_the_last_pass_finds_a_write_that_changed_no_time(copy, is_the_hosts):
    for name in ("table", "same"):
        (copy.source / name).write_text("old")
    with open(copy.source / "table", "r+b") as file, mmap.mmap(file.fileno(), 0) as table:
        table[:] = b"one"  # the page is now writable, so the kernel hears of no later write
        time.sleep(2 * CLOCK_TICK_NS / 1e9)
        copy.sender.skip_present() if is_the_hosts else copy.apply()
        table[:] = b"two"
    sent = copy.records(last=True)
    assert b"same" not in sent
    copy.apply(sent)
    assert (copy.target / "table").read_text() == "two"


def test_the_links_that_are_admitted_lead_nowhere_else_even_together(tmp_path):
    chance, mount, admitted = random.Random(5), tmp_path.resolve() / "in", 0
    (mount / "a" / "a").mkdir(parents=True)
    places = [(*above, name) for above in ((), ("a",), ("a", "a")) for name in "xy"]
    for _ in range(300):
        links = []
        for names in places:
            start = chance.choice(["", "", "", "/", f"{mount}/", f"{mount}x/"])
            steps = chance.choices(["..", "..", ".", "a", "x", "y"], k=chance.randint(1, 3))
            target = start + "/".join(steps)
            if stays_inside(bytes(mount), tuple(map(str.encode, names)), target.encode()):
                links.append(mount.joinpath(*names))
                links[-1].symlink_to(target)
        assert all(Path(os.path.realpath(link)).is_relative_to(mount) for link in links)
        admitted += len(links)
        for link in links:
            link.unlink()
    assert admitted > 300
    assert stays_inside(b"/in", (b"bin", b"tool"), b"../lib/tool")
    assert stays_inside(b"/in", (b"latest",), b"/in/runs/7")


def test_no_link_is_followed_at_either_end(copy, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("private")
    (copy.source / "folder").symlink_to(outside)
    (copy.source / "file").symlink_to(outside / "file")
    os.mkfifo(copy.source / "fifo")
    sent = copy.records()
    assert b"private" not in sent
    copy.apply(sent)
    with pytest.raises(NotADirectoryError):
        copy.apply(records(["_File", [b"folder", b"file"], 0o644, 0], b"changed", b""))
    copy.apply(records(["_File", [b"file"], 0o644, 0], b"changed", b"", ["_Done"]))
    assert [each.read_text() for each in outside.iterdir()] == ["private"]
    assert sorted(os.listdir(copy.target)) == ["file", "folder"]


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (["_Folder", [b".."], 0o755], "leaves the folder"),
        (["_Gone", [b"a/../../b"]], "leaves the folder"),
        (["_Gone", [b""]], "leaves the folder"),
        (["_Gone", []], "malformed"),
        (["_Gone", [b"a\0"]], "null"),
        (["_File", [b"a"], 0o4755, 0], "malformed"),
        (["_Folder", [b"a"] * (MAX_DEPTH + 1), 0o755], "malformed"),
        (bytes(2**20), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_no_sender_writes_is_refused(copy, record, why):
    with pytest.raises(ValueError, match=why):
        copy.apply(records(record))
    assert os.listdir(copy.target) == []


def test_a_copy_that_is_cut_or_too_large_leaves_the_old_file_whole(copy):
    (copy.target / "a").write_text("old")
    (copy.source / "a").write_bytes(bytes(1000))
    sent = copy.records()
    with pytest.raises(OSError, match="cut short"):
        copy.apply(sent[:500])
    with pytest.raises(OSError, match="larger than the run may"):
        copy.apply(sent, most_bytes=996)
    with pytest.raises(OSError, match="more files than the run may"):
        copy.apply(records(["_Link", [b"b"], b"a"]), most_names=0)
    assert [each.read_text() for each in copy.target.iterdir()] == ["old"]
    copy.apply(sent, most_bytes=997, most_names=0)


def test_a_file_that_fails_halfway_is_followed_by_nothing(copy):
    def fail(*_):
        raise OSError(errno.EIO, "the disk failed")

    (copy.source / "a").write_text("text")
    with patch("os.read", fail), pytest.raises(OSError, match="disk failed"):
        copy.records()
    with pytest.raises(ValueError, match="closed"):
        copy.records()
