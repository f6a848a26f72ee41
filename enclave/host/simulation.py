"""The glue between a simulated broker and the made-up vendors that it trusts."""

from pathlib import Path

import msgspec

from attest.base.files import locked_folder, read_limited, write_whole
from attest.broker.folder import VENDORS_FILE, Simulation, init_broker
from attest.collateral.archive import write_archive
from attest.errors import BadInput
from attest.identity import BrokerIdentity
from attest.snp import AmdFamily
from attest.snp.report import TCB_LAYOUTS
from attest.tees import TEES
from sim.sgx.platform import load_stored
from sim.sgx.vendor import Vendor
from sim.snp.vendor import TCB, AmdVendor
from sim.tpm.vendor import TpmVendor

FORMAT = 1
ROOT_FILE = "simulated-root.pem"  # public; for `enclave verify --root`
AMD_FILE, AMD_ROOT_FILE = "simulated-amd.json", "simulated-amd-root.pem"
MAX_VENDORS_BYTES = 256 * 1024
# The keys of a grant that admit a `simulated_chip`, and no older one.
SIMULATED_CHIP_TERMS = {
    "products": ["Genoa"],
    "min_tcb": {part: TCB[part] for part in TCB_LAYOUTS["Genoa"]},
}


class _Vendors(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    sgx: str
    tpm: str


def init_simulated_broker(folder: Path, *, own_key: bool = True) -> BrokerIdentity:
    """Make a broker that trusts new, simulated vendors. `own_key` ignores ENCLAVE_MASTER_KEY."""
    sgx, tpm = Vendor.create(), TpmVendor.create()
    vendors = msgspec.json.encode(_Vendors(sgx=sgx.to_json().decode(), tpm=tpm.to_json()))
    simulation = Simulation(sgx.root, sgx.collateral(), tpm.root, vendors)
    identity = init_broker(folder, simulation=simulation, own_key=own_key)
    write_whole(folder / ROOT_FILE, sgx.root_ca.certificate_pem.encode(), 0o600)
    return identity


def simulation_kit(folder: Path) -> dict[str, str]:
    """What a host needs in place of hardware: a new platform, and a maker of software TPMs."""
    vendors = _load(folder)
    return {
        "platform": Vendor.from_json(vendors.sgx).make_platform().to_json().decode(),
        "tpm_factory": TpmVendor.from_json(vendors.tpm).make_factory().to_json(),
    }


async def simulated_chip(folder: Path, *, own_key: bool = True) -> str:
    """What a host needs in place of an SEV-SNP processor, as JSON."""
    return (await simulated_amd(folder, own_key=own_key)).make_chip().to_json().decode()


def simulated_root(folder: Path, tee: str) -> bytes:
    """The root to which a TEE's evidence must lead at this simulated broker."""
    if (TEES[tee].shares or tee) == "snp":
        return _load_amd(folder).root
    return load_vendor(folder).root


def load_vendor(folder: Path) -> Vendor:
    """The stand-in for Intel, which can issue other collateral for the broker to import."""
    return Vendor.from_json(_load(folder).sgx)


async def simulated_amd(folder: Path, *, own_key: bool = True) -> AmdVendor:
    """The stand-in for AMD that a simulated broker trusts.

    It is made on first need, since its RSA keys are slow to make and older brokers have none.
    """
    from attest.broker.service import open_broker  # slow to import, and a first run needs none

    _load(folder)  # a broker for hardware has no vendors
    path = folder / AMD_FILE
    with locked_folder(folder):
        if not path.exists():
            write_whole(path, AmdVendor.create().to_json(), 0o600)
    vendor = _load_amd(folder)
    if not (folder / AMD_ROOT_FILE).exists():  # written last, so that a crash leaves work to resume
        async with open_broker(folder, own_key=own_key) as broker:
            await broker.trust_simulated_root("snp", vendor.root)
            if not any(isinstance(held.family, AmdFamily) for held in await broker.collateral()):
                await broker.import_collateral(write_archive([vendor.collateral()]))
        write_whole(folder / AMD_ROOT_FILE, vendor.ark.pem, 0o600)
    return vendor


def _load_amd(folder: Path) -> AmdVendor:
    stored = read_limited(folder / AMD_FILE, MAX_VENDORS_BYTES, "the simulated AMD")
    return AmdVendor.from_json(stored)


def _load(folder: Path) -> _Vendors:
    path = folder / VENDORS_FILE
    if not path.exists():
        raise BadInput(
            f"{folder} holds no simulated vendors.", "`enclave broker init --simulated` makes them."
        )
    what = "the simulated vendors"
    return load_stored(read_limited(path, MAX_VENDORS_BYTES, what), _Vendors, what)
