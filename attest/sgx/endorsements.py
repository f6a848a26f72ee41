"""Authenticates collateral by itself, so that it can be stored before any quote needs it."""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec
from cryptography import x509

from attest.errors import Refused
from attest.evidence.validity import Dated, Period, reading
from attest.sgx import chains
from attest.sgx.chains import PCK_CAS, TCB_SIGNER, common_name, period_of
from attest.sgx.collateral import Collateral, Family

_BAD = "bad-collateral"
_REMEMBERED_COLLATERAL = 64
_QE_OF = {"SGX": "QE", "TDX": "TD_QE"}
_Instant = Annotated[datetime, msgspec.Meta(tz=True)]


class Part(NamedTuple):
    """One of the four things in collateral that are signed, and renewed, apart."""

    fields: tuple[str, ...]  # of Collateral
    scope: str  # parts with the same scope are editions of one thing
    number: int  # the TCB evaluation's, or the CRL's
    period: Period
    signer: x509.Certificate

    @property
    def edition(self) -> tuple[int, datetime]:
        return self.number, self.period.start


class _Document(msgspec.Struct, rename="camel", kw_only=True):
    id: str = ""  # version 2 of the TCB info has none
    version: int
    issue_date: _Instant
    next_update: _Instant
    tcb_evaluation_data_number: int


class _TcbInfo(_Document, kw_only=True):
    fmspc: str
    pce_id: str


class Endorsements(Dated):
    """Collateral whose signatures lead to the root. `require_current` checks its dates."""

    def __init__(self, collateral: Collateral, root: bytes) -> None:
        """Check who signed each part of the collateral, or raise Refused."""
        with reading("the trusted root", "untrusted-root"):
            anchor = x509.load_der_x509_certificate(root)
        tcb_info, tcb = _document(collateral, "tcb_info", "TCB info", root)
        self.qe_identity, qe = _document(collateral, "qe_identity", "QE identity", root)
        if tcb.version < 3:
            raise Refused(
                _BAD,
                f"The TCB info has version {tcb.version}, which dcap-qvl cannot read.",
                "Fetch the collateral again through version 4 of the PCS API.",
            )
        if _QE_OF.get(tcb.id) != qe.id:
            raise Refused(
                _BAD, f"The TCB info is for {tcb.id!r}, but the QE identity for {qe.id!r}."
            )
        with reading("the TCB info", _BAD):
            platform = msgspec.json.decode(collateral.tcb_info, type=_TcbInfo)

        with reading("the PCK CRL's certificates", _BAD):
            chain = chains.load_chain(collateral.pck_crl_issuer_chain.encode())
            chains.require_chain(chain, [list(PCK_CAS)], root, "the PCK CRL", _BAD)
        pck_crl, _ = _crl(collateral, ("pck_crl", "pck_crl_issuer_chain"), "PCK CRL", chain[0])
        root_crl, self.revoked_signers = _crl(collateral, ("root_ca_crl",), "root CA's CRL", anchor)

        self.collateral, self.pce_id = collateral, platform.pce_id.lower()
        self.family = Family(tcb.id.lower(), platform.fmspc.lower(), PCK_CAS[common_name(chain[0])])
        self.tcb_info = tcb_info._replace(scope=f"{tcb_info.scope} {self.family.fmspc}")
        self.evaluation = tcb_info.number  # Intel's number for a round of findings
        self.parts = parts = (self.tcb_info, self.qe_identity, pck_crl, root_crl)
        for part in parts:
            if part.signer.serial_number in self.revoked_signers:
                raise Refused(
                    _BAD, f"The certificate that signed the {part.period.what} is revoked."
                )
        self.periods = [part.period for part in parts] + [period_of(part.signer) for part in parts]


authenticate = lru_cache(maxsize=_REMEMBERED_COLLATERAL)(Endorsements)


def _document(collateral: Collateral, field: str, what: str, root: bytes) -> tuple[Part, _Document]:
    fields = (field, f"{field}_signature", f"{field}_issuer_chain")
    text, signature, pem = (getattr(collateral, name) for name in fields)
    with reading(f"the {what}", _BAD):
        chain = chains.load_chain(pem.encode())
        chains.require_chain(chain, [[TCB_SIGNER]], root, f"the {what}", _BAD)
        key = chains.public_key(chain[0])
        if len(signature) != 64 or not chains.signed_by(key, signature, text.encode()):
            raise Refused(
                _BAD,
                f"The signature on the {what} does not match.",
                "Keep its JSON exactly as it was served: reformatting breaks the signature.",
            )
        document = msgspec.json.decode(text, type=_Document)
    period = Period(what, document.issue_date, document.next_update)
    number = document.tcb_evaluation_data_number
    return Part(fields, f"{what} {document.id}", number, period, chain[0]), document


def _crl(
    collateral: Collateral, fields: tuple[str, ...], what: str, issuer: x509.Certificate
) -> tuple[Part, frozenset[int]]:
    with reading(f"the {what}", _BAD):
        crl = x509.load_der_x509_crl(getattr(collateral, fields[0]))
        if crl.issuer != issuer.subject or not crl.is_signature_valid(chains.public_key(issuer)):
            raise Refused(_BAD, f"The {what} was not signed by {common_name(issuer)}.")
        numbers = [e.value for e in crl.extensions if isinstance(e.value, x509.CRLNumber)]
        if crl.next_update_utc is None or not numbers:
            raise Refused(_BAD, f"The {what} has no expiry date or no number.")
        period = Period(what, crl.last_update_utc, crl.next_update_utc)
        part = Part(fields, f"CRL {common_name(issuer)}", numbers[0].crl_number, period, issuer)
        return part, frozenset(entry.serial_number for entry in crl)
