"""The SGX extension of a PCK certificate (Intel's "SGX PCK Certificate and CRL Profile")."""

from asn1crypto import core
from cryptography import x509

_SGX = "1.2.840.113741.1.13.1"
_STANDARD_TYPE = 0


class _Entry(core.Sequence):  # type: ignore[misc]
    _fields = [("id", core.ObjectIdentifier), ("value", core.Any)]  # noqa: RUF012


class _Entries(core.SequenceOf):  # type: ignore[misc]
    _child_spec = _Entry


class _SgxType(core.Enumerated):  # type: ignore[misc]
    _map = {_STANDARD_TYPE: "standard"}  # noqa: RUF012


def sgx_extension(
    *, ppid: bytes, cpu_svn: bytes, pce_svn: int, pce_id: bytes, fmspc: bytes
) -> x509.UnrecognizedExtension:
    """The extension that states a platform's identity and security versions."""
    tcb = [*map(core.Integer, [*cpu_svn, pce_svn]), core.OctetString(cpu_svn)]
    entries = [
        core.OctetString(ppid),
        _numbered(f"{_SGX}.2", tcb),
        core.OctetString(pce_id),
        core.OctetString(fmspc),
        _SgxType(_STANDARD_TYPE),
    ]
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(_SGX), _numbered(_SGX, entries).dump())


def _numbered(parent: str, values: list[object]) -> _Entries:
    return _Entries([{"id": f"{parent}.{n}", "value": v} for n, v in enumerate(values, start=1)])
