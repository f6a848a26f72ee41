"""What enters a bundle from the owner's folder, and what never does."""

import base64
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from attest.errors import BadInput
from enclave.builder.ignore import IgnoreLists
from enclave.builder.recognition import PIECE_BYTES
from enclave.builder.selection import Selection
from enclave.builder.sources import Sources
from enclave.manifest import load_manifest
from tests.enclave.builder.support import certificate_and_key, write_agent, write_files


def chosen(folder, agent_folder=None, withheld=()):
    with tempfile.TemporaryDirectory() as elsewhere:
        manifest = load_manifest(write_agent(Path(elsewhere)))
    manifest = replace(manifest, path=(agent_folder or folder) / "enclave.toml")
    selection = Selection(manifest, dict.fromkeys(withheld, "it is ours"), ())
    walk = Sources(folder, selection, measured=agent_folder is not None)
    return {name for name, source in walk if source}, "\n".join(selection.warnings)


def private_key(encoding, form):
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(
        getattr(serialization.Encoding, encoding),
        getattr(serialization.PrivateFormat, form),
        serialization.NoEncryption(),
    )


PEM_KEY = private_key("PEM", "PKCS8").decode()
KEYS = {
    "notes.txt": PEM_KEY,
    "windows.pem": PEM_KEY.replace("\n", "\r\n"),
    "old.pem": private_key("PEM", "TraditionalOpenSSL"),
    "id_ecdsa": private_key("PEM", "OpenSSH"),
    "key.der": private_key("DER", "PKCS8"),
    "sec1.der": private_key("DER", "TraditionalOpenSSL"),
    "account.json": json.dumps({"private_key": PEM_KEY}),
    "inline.py": "KEY = (\n"
    + "".join(f"    {line!r}\n" for line in PEM_KEY.splitlines(True))
    + ")",
    "jwk.json": json.dumps({"kty": "EC", "d": "A" * 43}),
    "age.txt": "# created today\nAGE-SECRET-KEY-1" + "Q" * 58,
    **{f"{name}.pem": PEM_KEY.encode(name) for name in ("utf-16", "utf-16-be", "utf-32")},
    **{f"kube{n}": b"key: " + base64.b64encode(b" " * n + PEM_KEY.encode()) for n in range(3)},
    "across-pieces.log": "x" * (2 * PIECE_BYTES - 20) + PEM_KEY,
    "late-and-wide.log": ("x" * PIECE_BYTES + PEM_KEY).encode("utf-16"),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_private_key_stays_out_whatever_its_name(tmp_path, name):
    names, warnings = chosen(write_files(tmp_path, {name: KEYS[name]}))
    assert not names
    assert f"{name}: it holds a private key" in warnings


def test_public_keys_and_code_about_keys_go_in(tmp_path):
    files = {
        "ca.pem": certificate_and_key()[0],
        "parse.py": 'if text.startswith("-----BEGIN PRIVATE KEY-----"):\n    pass\n',
        "jwk.json": json.dumps({"kty": "EC", "x": "A" * 43}),
        "environment.py": "",
        "pyproject.toml": "[project]\n",
    }
    assert chosen(write_files(tmp_path, files)) == (set(files), "")


def test_credentials_and_clutter_stay_out(tmp_path):
    loud = [".env", ".env.local", "deep/.ENV", "prod.env", ".netrc", "uv.toml", "broker/master.key"]
    quiet = [".git/config", "env/pyvenv.cfg", "env/lib/a.py", "__pycache__/a.pyc", "old.bundle"]
    files = dict.fromkeys([*loud, *quiet, "broker/store", "out/report", "agent.py"], "")
    files |= {"requirements-dev.txt": "-i https://me:pw@index.test", "x": "enclave-bundle.json\0"}
    names, warnings = chosen(write_files(tmp_path, files), withheld=[tmp_path / "out"])
    assert names == {"agent.py"}
    assert len(warnings.splitlines()) == len(loud) + 1
    with pytest.raises(BadInput, match="it is a broker's folder"):
        chosen(tmp_path / "broker")


def test_a_link_is_copied_only_if_its_target_would_go_in_anyway(tmp_path):
    files = {"lib/a.py": "", ".env": "KEY=1", ".git/config": "", "out/report": ""}
    folder = write_files(tmp_path / "agent", files)
    (tmp_path / "outside").write_text("private")
    links = {
        "same.py": "lib/a.py",
        "alias": "lib",
        "escape": "../outside",
        "parent": "..",
        "settings": ".env",
        "history": ".git/config",
        "results": "out/report",
        "lib/again": "..",
        "loop": "loop",
        "broken": "nothing",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    names, warnings = chosen(folder, withheld=[folder / "out"])
    assert names == {"lib/a.py", "same.py", "alias/a.py"}
    assert "escape: it is a link out of the folder" in warnings
    assert "settings: it is a link to something that is left out" in warnings
    assert "loop: it is a broken or circular link" in warnings
    assert "pipe: it is a socket, a pipe or a device" in warnings


def test_the_agents_ignore_list_also_covers_measured_folders_inside_it(tmp_path):
    files = {".enclaveignore": "data/\ndata/draft.txt\n", "data/draft.txt": "", "data/final": ""}
    write_files(tmp_path, files)
    assert chosen(tmp_path)[0] == set()
    assert chosen(tmp_path / "data", tmp_path)[0] == {"final"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", [".enclaveignore", ".gitignore"])
def test_an_ignore_list_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    text = newline.join(["*.log ", "# a remark", "", "  résumé/", "!keep.log", "./b"])
    files = dict.fromkeys(["a.log", "b", "keep.log", "re\u0301sume\u0301/cv"], "")
    write_files(tmp_path, {**files, name: text.encode(encoding)})
    assert chosen(tmp_path)[0] == {"keep.log"}


def test_a_link_to_a_folder_does_not_bring_what_is_ignored_in_it(tmp_path):
    files = {".enclaveignore": "lib/a.txt", "lib/.gitignore": "b.txt"}
    write_files(tmp_path, files | dict.fromkeys(["lib/a.txt", "lib/b.txt", "lib/c.txt"], ""))
    (tmp_path / "alias").symlink_to("lib")
    assert chosen(tmp_path)[0] == {"lib/c.txt", "alias/c.txt"}


def test_gitignore_is_read_as_git_reads_it(tmp_path):
    chance = random.Random(1)
    paths = [
        f"{a}{b}{c}" for a in ("", "a/", "b/") for b in ("", "a/", "ab/") for c in ("x", "y.b")
    ]
    folder = write_files(tmp_path / "top", dict.fromkeys(paths, ""))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    parts = ["a", "b", "x", "*", "**", "*.b", "a?", "[ab]", "[!a]", "y\\.b", "top"]
    for _ in range(60):
        lists = {
            name: "".join(
                chance.choice(["", "", "!", "/"])
                + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
                + chance.choice(["\n", "\n", "/\n"])
                for _ in range(2)
            )
            for name in (".gitignore", "top/.gitignore", "top/a/.gitignore")
        }
        lists[".gitignore"] += "!/top\n"
        write_files(tmp_path, lists)
        listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        kept = subprocess.check_output(listing, cwd=folder, text=True).split()
        assert chosen(folder)[0] == set(kept) & set(paths), lists


def test_only_the_projects_own_gitignore_files_count(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {
        ".gitconfig": "[core]\nexcludesFile = ~/.gitignore\n",
        ".gitignore": "global.txt",
        "project/.git/info/exclude": "mine.txt",
        "project/.gitignore": "shared.txt\nagent/",  # the agent is built though git ignores it
    }
    names = {"global.txt", "mine.txt", "shared.txt"}
    write_files(tmp_path, files | {f"project/agent/{name}": "" for name in names})
    assert chosen(tmp_path / "project/agent")[0] == {"global.txt", "mine.txt"}
    (tmp_path / "project/.gitignore").write_text("*\nshared.txt")
    assert chosen(tmp_path / "project/agent")[0] == {"global.txt", "mine.txt"}


def test_enclaveignore_and_a_measured_folder_override_gitignore_but_admit_no_key(tmp_path):
    lists = {
        ".gitignore": "*.json\nbuild/\ndist/\nweights/\n*.bin\n*.pem",
        ".enclaveignore": "!config.json\n!build/\n!dist/web/app.js\n!*.pem\n!.env",
    }
    wanted = {"config.json", "build/a.js", "dist/web/app.js"}
    others = ["local.json", "build/b.json", "dist/c.js", "dist/web/d.js", "weights/w.bin", ".env"]
    write_files(tmp_path, lists | dict.fromkeys([*wanted, *others], "") | {"key.pem": PEM_KEY})
    assert chosen(tmp_path)[0] == wanted
    assert chosen(tmp_path / "weights", tmp_path)[0] == {"w.bin"}


def test_admitted_npm_packages_are_whole_whatever_git_ignores(tmp_path):
    lists = {".gitignore": "node_modules/\ndist/\nlib/", ".enclaveignore": "!node_modules\n*.map"}
    package = "server/node_modules/a"
    wanted = {f"{package}/dist/a.js", f"{package}/node_modules/b/lib/b.js"}
    others = ["server/dist/c.js", f"{package}/dist/a.js.map", f"{package}/.npmrc"]
    write_files(tmp_path, lists | dict.fromkeys([*wanted, *others], ""))
    assert chosen(tmp_path)[0] == wanted


@pytest.mark.filterwarnings("error")
def test_no_pattern_breaks_the_matcher(tmp_path):
    chance = random.Random(2)
    for _ in range(500):
        (tmp_path / "list").write_text("".join(chance.choices("a*?[]!^-&~|\\/.\n# :", k=12)))
        verdict = IgnoreLists("list", tmp_path).ignores(tmp_path / "a/b.c", is_folder=False)
        assert verdict in (True, False, None)
    (tmp_path / ".gitignore").write_text("ok\n" + "*a" * 9)
    with pytest.raises(BadInput, match="line 2 has more than 8 wildcards"):
        chosen(tmp_path)
