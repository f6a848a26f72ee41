"""Plays Azure's paravisor for a simulated VM: gives it a vTPM that a simulated chip vouches for.

The vTPM's key is in a file of the host's, so this proves nothing against that host.
"""

import hashlib
import shutil
from pathlib import Path

import msgspec

from attest.base.files import locked_folder
from attest.errors import Refused
from enclave.base.home import make_private
from enclave.host.identity import Enrolment
from sim.tpm.software import STATE_FILE


class _Certified(msgspec.Struct):
    vek: bytes  # a run needs no more of its chip, whose class is slow to import


def paravisor_of(firmware: Path) -> str:
    """The simulated paravisor's launch digest. It covers the firmware, as Azure's does."""
    with firmware.open("rb") as file:
        return hashlib.file_digest(file, "sha384").hexdigest()


def provision(state_folder: Path, enrolment: Enrolment, firmware: Path) -> bytes:
    """Leave swtpm's state for one boot in `state_folder`, and return the chip's certificate."""
    record = enrolment.load()
    if not (record and record.chip):
        raise Refused(
            "host-not-enrolled",
            "This host has no simulated SEV-SNP chip from the broker.",
            "Make a new token with `enclave broker join-token`, and on this host run "
            "`enclave enrol --broker URL --token FILE`.",
        )
    paravisor, templates = paravisor_of(firmware), make_private(enrolment.folder / "vtpms")
    template = templates / hashlib.sha256(f"{record.chip} {paravisor}".encode()).hexdigest()[:32]
    with locked_folder(templates):
        if not (template / STATE_FILE).exists():  # an RSA key is slow to make
            from sim.azure.vtpm import manufacture
            from sim.snp.chip import Chip

            manufacture(template, Chip.from_json(record.chip), bytes.fromhex(paravisor))
    shutil.copy(template / STATE_FILE, make_private(state_folder))
    return msgspec.json.decode(record.chip, type=_Certified).vek
