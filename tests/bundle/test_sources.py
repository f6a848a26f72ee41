"""What enters a bundle from the owner's folder, and what never does."""

import json
import os
import random
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from attest.errors import BadInput
from enclave.bundle.ignore import IgnoreRules
from enclave.bundle.sources import Sources
from tests.bundle.support import certificate_and_key, write_files


def chosen(folder, agent_folder=None, withheld=()):
    warnings = []
    walk = Sources(folder, agent_folder or folder, withheld, warnings)
    return {name for name, source in walk if source}, "\n".join(warnings)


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
    with pytest.raises(BadInput, match="looks like a broker's folder"):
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
def test_an_ignore_list_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = newline.join(["*.log ", "# a remark", "", "  résumé/", "!keep.log"])
    files = dict.fromkeys(["a.log", "keep.log", "re\u0301sume\u0301/cv"], "")
    write_files(tmp_path, {**files, ".enclaveignore": text.encode(encoding)})
    assert chosen(tmp_path)[0] == {"keep.log"}


def test_ignore_rules_agree_with_git(tmp_path):
    chance = random.Random(1)
    paths = [
        f"{a}{b}{c}" for a in ("", "a/", "b/") for b in ("", "a/", "ab/") for c in ("x", "y.b")
    ]
    write_files(tmp_path, dict.fromkeys(paths, ""))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    parts = ["a", "b", "x", "*", "**", "*.b", "a?", "[ab]", "[!a]", "y\\.b"]
    for _ in range(60):
        text = "".join(
            chance.choice(["", "", "!", "/"])
            + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
            + chance.choice(["\n", "\n", "/\n"])
            for _ in range(3)
        )
        (tmp_path / ".enclaveignore").write_text(text)
        listing = ["git", "ls-files", "--others", "--exclude-from=.enclaveignore"]
        kept = subprocess.check_output(listing, cwd=tmp_path, text=True).split()
        assert chosen(tmp_path)[0] == set(kept) - {".enclaveignore"}, text


def test_no_pattern_breaks_the_matcher():
    chance = random.Random(2)
    for _ in range(500):
        rules = IgnoreRules("".join(chance.choices("a*?[]!^-\\/.\n#", k=12)))
        assert rules.ignores("a/b.c", is_folder=False) in (True, False)
