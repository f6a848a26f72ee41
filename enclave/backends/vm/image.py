"""The folder that `enclave export vm` writes, and the description in it."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from attest.base.files import read_text
from attest.errors import BadInput

DESCRIPTION = "image.json"
DISK = "disk.raw"
UKI = "boot.efi"  # the unified kernel image, which the disk has too
SNP_UKI = "boot-snp.efi"  # the same, but for a command line under which no AML runs
KERNEL = "vmlinuz"  # alone, to find out whether KVM works
MAX_DESCRIPTION_BYTES = 64 * 1024

_Digest = Annotated[str, Meta(pattern=r"\A([0-9a-f]{64}|[0-9a-f]{96})\Z")]


class SnpLaunch(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The machine for which SEV-SNP's launch digest was computed."""

    firmware: _Digest  # its file's SHA-256
    cpu: str
    cpus: int


class Description(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """What a boot of the image will show. It is only as trustworthy as whoever built it."""

    format: Literal[1]
    kernel: str = ""  # its release
    root_hash: _Digest
    files: dict[str, _Digest]  # the SHA-256 of each
    expected: dict[str, dict[str, _Digest]]  # by TEE, and then by the grant's key
    snp: SnpLaunch | None = None


class Image(msgspec.Struct, frozen=True):
    """An image on this machine."""

    folder: Path
    description: Description

    @property
    def disk(self) -> Path:
        return self.folder / DISK


def read_description(path: Path) -> Description:
    """Read an image's description, from its file or its folder."""
    path = path / DESCRIPTION if path.is_dir() else path
    text = read_text(path, MAX_DESCRIPTION_BYTES, "the image's description")
    try:
        return msgspec.json.decode(text, type=Description)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} does not describe a VM image: {error!s:.200}.",
            f"Give the {DESCRIPTION} that `enclave export vm` wrote.",
        ) from None


def read_image(folder: Path) -> Image:
    """The image in `folder`. Its files are not checked here: attestation does that."""
    return Image(folder.absolute(), read_description(folder))
