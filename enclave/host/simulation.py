"""The glue between a simulated broker and the made-up vendors that it trusts."""

from pathlib import Path

import msgspec

from attest.base.files import read_limited, write_whole
from attest.broker.folder import VENDORS_FILE, Simulation, init_broker
from attest.errors import BadInput
from attest.identity import BrokerIdentity
from sim.sgx.platform import load_stored
from sim.sgx.vendor import Vendor
from sim.tpm.vendor import TpmVendor

FORMAT = 1
ROOT_FILE = "simulated-root.pem"  # public; for `enclave verify --root`
MAX_VENDORS_BYTES = 256 * 1024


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


def load_vendor(folder: Path) -> Vendor:
    """The stand-in for Intel, which can issue other collateral for the broker to import."""
    return Vendor.from_json(_load(folder).sgx)


def _load(folder: Path) -> _Vendors:
    path = folder / VENDORS_FILE
    if not path.exists():
        raise BadInput(
            f"{folder} holds no simulated vendors.", "`enclave broker init --simulated` makes them."
        )
    what = "the simulated vendors"
    return load_stored(read_limited(path, MAX_VENDORS_BYTES, what), _Vendors, what)
