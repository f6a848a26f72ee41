import io
import json
import tarfile

import pyrage

from enclave.owner.keys import OwnerKey


def new_owner():
    return OwnerKey([str(pyrage.x25519.Identity.generate())])


def write_tree(folder, tree):
    """`tree` has each file's bytes by its path, and None for a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir(exist_ok=True) if content is None else (folder / name).write_bytes(
            content
        )
    return folder


def read_tree(folder):
    paths = sorted(folder.rglob("*"))
    assert not any(path.is_symlink() for path in paths)
    return {str(p.relative_to(folder)): None if p.is_dir() else p.read_bytes() for p in paths}


def entry(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


def archive_of(label, *entries):
    """Written without the product's packer, as an attacker would."""
    head = entry("sealed.json", json.dumps({"format": 1, **label}).encode())
    return b"".join([head, *entries, bytes(1024)])


def encrypted_for(owner, plain):
    return pyrage.encrypt(plain, [pyrage.x25519.Recipient.from_str(owner.recipient)])


def members_of(sealed, identity):
    """Read without the product's unpacker."""
    plain = pyrage.decrypt(sealed.read_bytes(), [pyrage.x25519.Identity.from_str(identity)])
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
