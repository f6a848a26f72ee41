"""The PCK certificate, by which Intel vouches for one platform at one patch level."""

from functools import lru_cache
from typing import NamedTuple

import dcap_qvl
from cryptography import x509

from attest.errors import Refused
from attest.sgx.chains import (
    PCK_CAS,
    PCK_LEAF,
    Period,
    common_name,
    load_chain,
    reading,
    require_chain,
)

_WHAT = "the quote's PCK certificate"
_REMEMBERED_CHAINS = 256


class PckChain(NamedTuple):
    """What a chain claims. None of it counts before `authenticate`."""

    certificates: tuple[x509.Certificate, ...]
    ca: str
    ppid: str
    fmspc: str
    pce_id: str

    def authenticate(self, root: bytes) -> list[Period]:
        """Check the signatures up to `root`, and say when they hold. CRLs are not consulted."""
        with reading(_WHAT, "malformed-quote"):
            roles = [[PCK_LEAF], list(PCK_CAS)]
            require_chain(self.certificates, roles, root, "the quote", "bad-signature")
            return [Period.of(certificate) for certificate in self.certificates[:-1]]


@lru_cache(maxsize=_REMEMBERED_CHAINS)
def read_pck_chain(pem: bytes) -> PckChain:
    """Parse the chain in a quote without verifying it, or raise Refused."""
    with reading(_WHAT, "malformed-quote"):
        certificates = load_chain(pem)
        issuer = common_name(certificates[1]) if len(certificates) > 1 else ""
        if issuer not in PCK_CAS:
            raise Refused("malformed-quote", f"No PCK CA follows {_WHAT}.")
        extension = dcap_qvl.parse_pck_extension_from_pem(pem)
    return PckChain(
        tuple(certificates),
        ca=PCK_CAS[issuer],
        ppid=extension.ppid.hex(),
        fmspc=extension.fmspc.hex(),
        pce_id=extension.pce_id.hex(),
    )
