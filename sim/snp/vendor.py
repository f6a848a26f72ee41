"""Plays AMD's part for one product: certifies chips and publishes collateral, sound or faulty."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
from asn1crypto import core
from asn1crypto import x509 as asn1
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from attest.base.certificates import Extension, key_usage
from attest.errors import BadInput
from attest.snp import AmdCollateral
from attest.snp.chains import CHIP_ID_OID, ISSUER_NAMES, PRODUCT_OID, PROVIDER_OID, TCB_OIDS
from attest.snp.report import CHIP_ID_BYTES, TCB_LAYOUTS, KeyKind
from sim.sgx.platform import FORMAT, load_stored
from sim.snp.chip import Chip

TCB = {"fmc": 1, "bootloader": 10, "tee": 2, "snp": 23, "microcode": 200}  # only Turin has an FMC

_ORGANISATION = "SIMULATED by enclave-runner (not AMD)"
_RSA_BITS = 2048  # AMD's keys have 4,096, which take seconds to make
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)
_EPOCH, _END = datetime(2020, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_TEN_YEARS = timedelta(days=3653)
_CLOCK_SKEW = timedelta(hours=1)


class Authority(NamedTuple):
    """An ARK, an ASK or an ASVK, with its private key."""

    certificate: x509.Certificate
    key: rsa.RSAPrivateKey

    @classmethod
    def create(cls, name: str, issuer: "Authority | None" = None) -> "Authority":
        key = rsa.generate_private_key(65537, _RSA_BITS)
        usage = key_usage("key_cert_sign", *([] if issuer else ["crl_sign"]))
        constraints = x509.BasicConstraints(ca=True, path_length=0 if issuer else None)
        signer = (issuer.certificate.subject, issuer.key) if issuer else (_name(name), key)
        return cls(_certify(name, key.public_key(), *signer, [usage, (constraints, True)]), key)

    @classmethod
    def from_pem(cls, text: str) -> "Authority":
        key = serialization.load_pem_private_key(text.encode(), None)
        if not isinstance(key, rsa.RSAPrivateKey):
            raise ValueError("the key is not an RSA key")
        return cls(x509.load_pem_x509_certificate(text.encode()), key)

    def to_pem(self) -> str:
        form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return (self.pem + self.key.private_bytes(Encoding.PEM, *form)).decode()

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    @property
    def der(self) -> bytes:
        return self.certificate.public_bytes(Encoding.DER)


class _Stored(msgspec.Struct):
    format: int
    product: str
    ark: str
    issuer: str
    kind: KeyKind


class AmdVendor(NamedTuple):
    """A product's ARK, and one ASK that issues VCEKs or one ASVK that issues VLEKs."""

    product: str
    ark: Authority
    issuer: Authority
    kind: KeyKind

    @classmethod
    def create(cls, product: str = "Genoa") -> "AmdVendor":
        # Verifiers tell these certificates' roles by AMD's common names.
        ark = Authority.create(f"ARK-{product}")
        return cls(product, ark, ark, "vcek").with_new_issuer()

    def with_new_issuer(self, kind: KeyKind = "vcek") -> "AmdVendor":
        """The same root, with another ASK or with an ASVK."""
        issuer = Authority.create(ISSUER_NAMES[kind].format(self.product), self.ark)
        return self._replace(issuer=issuer, kind=kind)

    @classmethod
    def from_json(cls, data: bytes | str) -> "AmdVendor":
        stored = load_stored(data, _Stored, "the simulated AMD")
        try:
            ark, issuer = Authority.from_pem(stored.ark), Authority.from_pem(stored.issuer)
        except (ValueError, TypeError, x509.InvalidVersion):
            cause = "The simulated AMD's keys are damaged."
            raise BadInput(cause, "Set up the simulation again.") from None
        return cls(stored.product, ark, issuer, stored.kind)

    def to_json(self) -> bytes:
        """Holds the vendor's private keys."""
        keys = self.ark.to_pem(), self.issuer.to_pem()
        return msgspec.json.encode(_Stored(FORMAT, self.product, *keys, self.kind))

    @property
    def root(self) -> bytes:
        return self.ark.der

    def make_chip(
        self,
        *,
        tcb: Mapping[str, int] = TCB,
        provider: str = "CN=cloud.example",
        not_after: datetime = _END,
        extensions: Mapping[str, bytes] | None = None,
    ) -> Chip:
        """A chip with a key for this TCB. `extensions` replace the honest ones, by OID."""
        key, is_vlek = ec.generate_private_key(ec.SECP384R1()), self.kind == "vlek"
        chip_id = b"" if is_vlek else os.urandom(CHIP_ID_BYTES[self.product])
        tcb = {part: tcb[part] for part in TCB_LAYOUTS[self.product]}
        values = {
            PRODUCT_OID: core.IA5String(self.product).dump(),
            **{TCB_OIDS[part]: core.Integer(version).dump() for part, version in tcb.items()},
            **({PROVIDER_OID: core.IA5String(provider).dump()} if is_vlek else {}),
            **({} if is_vlek else {CHIP_ID_OID: chip_id}),
            **(extensions or {}),
        }
        listed: list[Extension] = [
            (x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value), False)
            for oid, value in values.items()
        ]
        signer = self.issuer.certificate.subject, self.issuer.key
        made = _certify(f"SEV-{self.kind.upper()}", key.public_key(), *signer, listed, not_after)
        return Chip(
            product=self.product,
            chip_id=chip_id,
            tcb=tcb,
            is_vlek=is_vlek,
            vek=_with_serial_zero(made, self.issuer.key),
            key=key.private_numbers().private_value.to_bytes(48),
        )

    def collateral(
        self,
        *,
        at: datetime | None = None,
        lifetime: timedelta = _TEN_YEARS,
        revoked: Iterable[Authority] = (),
        number: int = 1,
    ) -> AmdCollateral:
        """Valid from an hour before `at` (now, by default) until `lifetime` after it."""
        at = (at or datetime.now(UTC)).astimezone(UTC).replace(microsecond=0)
        builder = x509.CertificateRevocationListBuilder(self.ark.certificate.subject)
        builder = builder.last_update(at - _CLOCK_SKEW).next_update(at + lifetime)
        builder = builder.add_extension(x509.CRLNumber(number), critical=False)
        for each in revoked:
            entry = x509.RevokedCertificateBuilder(each.certificate.serial_number, at - _CLOCK_SKEW)
            builder = builder.add_revoked_certificate(entry.build())
        crl = builder.sign(self.ark.key, hashes.SHA384(), rsa_padding=_PSS)
        return AmdCollateral(
            ark=self.root, issuer=self.issuer.der, crl=crl.public_bytes(Encoding.DER)
        )


def _name(common_name: str) -> x509.Name:
    parts = {NameOID.ORGANIZATION_NAME: _ORGANISATION, NameOID.COMMON_NAME: common_name}
    return x509.Name(x509.NameAttribute(oid, value) for oid, value in parts.items())


def _certify(
    name: str,
    key: rsa.RSAPublicKey | ec.EllipticCurvePublicKey,
    issuer: x509.Name,
    signer: rsa.RSAPrivateKey,
    extensions: Iterable[Extension],
    not_after: datetime = _END,
) -> x509.Certificate:
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, _name(name), key, serial, _EPOCH, not_after)
    for value, critical in extensions:
        builder = builder.add_extension(value, critical)
    return builder.sign(signer, hashes.SHA384(), rsa_padding=_PSS)


def _with_serial_zero(certificate: x509.Certificate, signer: rsa.RSAPrivateKey) -> bytes:
    """As every real VCEK and VLEK has, and as `cryptography` refuses to write."""
    changed = asn1.Certificate.load(certificate.public_bytes(Encoding.DER))
    changed["tbs_certificate"]["serial_number"] = 0
    body = changed["tbs_certificate"].dump()
    changed["signature_value"] = signer.sign(body, _PSS, hashes.SHA384())
    return bytes(changed.dump())
