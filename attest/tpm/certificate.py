"""X.509 as TPM vendors write it, which strict DER parsers turn down.

Chips pad a certificate to the size of its slot, put a TCG header before it, order the parts of a
name freely, and label RSA keys as OAEP. None of that touches the signed bytes, which are checked
exactly as they came. AMD's certificates are read here too, since those of its chips have serial 0.
"""

from datetime import datetime
from typing import Any, NamedTuple

from asn1crypto import core, keys, parser, x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from attest.tpm.public import TpmKey
from attest.tpm.structures import Algorithm, Reader

MAX_CERTIFICATE_BYTES = 16 * 1024

_NV_HEADER = b"\x10\x01\x00"  # TCG_PCCLIENT_STORED_CERT, which two bytes of size follow
_NV_FULL_CERTIFICATE = b"\x10\x02"
_RSA_LABELS = ("rsa", "rsaes_oaep", "rsassa_pss")
_SCHEMES = {
    "ecdsa": Algorithm.ECDSA,
    "rsassa_pkcs1v15": Algorithm.RSASSA,
    "rsassa_pss": Algorithm.RSAPSS,
}
_MIN_RSA_BITS = 2048
_MIN_CURVE_BITS = 256
_SHORT_NAMES = {
    "common_name": "CN",
    "country_name": "C",
    "locality_name": "L",
    "organization_name": "O",
    "organizational_unit_name": "OU",
    "state_or_province_name": "ST",
}
_TPM_ATTRIBUTES = {
    "2.23.133.2.1": "manufacturer",
    "2.23.133.2.2": "model",
    "2.23.133.2.3": "version",
}
# The last two only describe: no path is built for a policy, and no attribute restricts anything.
_UNDERSTOOD = {
    "basic_constraints",
    "key_usage",
    "extended_key_usage",
    "subject_alt_name",
    "certificate_policies",
    "subject_directory_attributes",
}
# asn1crypto parses on access, and fails in all of these ways on hostile bytes.
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class _Name(NamedTuple):
    text: str
    comparable: tuple[frozenset[tuple[str, str]], ...]  # whatever the string type, case or order


class Certificate:
    """What a certificate claims. Nothing in it has been verified."""

    def __init__(self, der: bytes) -> None:
        self.der = der  # without header or padding
        certificate = x509.Certificate.load(der)
        body = certificate["tbs_certificate"]
        algorithm = body["signature"]  # the copy that is signed
        if algorithm["algorithm"].dotted != certificate["signature_algorithm"]["algorithm"].dotted:
            raise ValueError("two signature algorithms")
        extensions = {extension["extn_id"].native: extension for extension in body["extensions"]}
        if len(extensions) != len(body["extensions"]):
            raise ValueError("a repeated extension")

        def value_of(name: str) -> Any:
            return extensions[name]["extn_value"].parsed.native if name in extensions else None

        self.subject, self.issuer = _name(body["subject"]), _name(body["issuer"])
        self.serial: int = body["serial_number"].native
        self.not_before = _time(body["validity"]["not_before"])
        self.not_after = _time(body["validity"]["not_after"])
        self.key = _key(body["subject_public_key_info"])
        least = _MIN_RSA_BITS if isinstance(self.key, rsa.RSAPublicKey) else _MIN_CURVE_BITS
        self.has_strong_key = self.key.key_size >= least
        constraints = value_of("basic_constraints") or {}
        self.is_authority = bool(constraints.get("ca"))
        self.path_length: int | None = constraints.get("path_len_constraint")
        usage, purposes = value_of("key_usage"), value_of("extended_key_usage")
        self.key_usage = None if usage is None else frozenset(usage)
        self.purposes = None if purposes is None else frozenset(purposes)
        critical = (name for name, extension in extensions.items() if extension["critical"].native)
        self.unknown_critical = [name for name in critical if name not in _UNDERSTOOD]
        self.extensions = {name: each["extn_value"].contents for name, each in extensions.items()}
        self.tpm = _describe_tpm(extensions.get("subject_alt_name"))
        self.signed = _first_value(certificate.contents)
        self.signature = _bits(certificate["signature_value"])
        self.signature_scheme = _SCHEMES.get(algorithm.signature_algo, Algorithm.NULL)
        self.signature_hash: str = algorithm.hash_algo

    @classmethod
    def parse(cls, data: bytes, what: str) -> "Certificate":
        reader = Reader(data, "malformed-certificate", what, limit=MAX_CERTIFICATE_BYTES)
        try:
            return cls(_first_value(without_nv_header(data)))
        except (*_PARSE_ERRORS, UnsupportedAlgorithm):
            raise reader.malformed("it is not an X.509 certificate for an RSA or ECC key") from None


def without_nv_header(data: bytes) -> bytes:
    """A certificate without the TCG header that some chips store before it."""
    return data[5:].removeprefix(_NV_FULL_CERTIFICATE) if data.startswith(_NV_HEADER) else data


def _first_value(data: bytes) -> bytes:
    return data[: parser.peek(data)]


def _second_field(pair: Any) -> bytes:
    """Its bytes as they are, whatever type the first field calls for."""
    return bytes(pair.contents[parser.peek(pair.contents) :])


def _bits(bit_string: Any) -> bytes:
    if bit_string.contents[0]:
        raise ValueError("not a whole number of bytes")
    return bytes(bit_string.contents[1:])


def _time(time: Any) -> datetime:
    value = time.native
    if not isinstance(value, datetime) or value.tzinfo is None:
        raise ValueError("not a moment in time")
    return value


def _key(info: Any) -> TpmKey:
    if info["algorithm"]["algorithm"].native in _RSA_LABELS:
        numbers = keys.RSAPublicKey.load(_bits(core.load(_second_field(info))))
        modulus, exponent = numbers["modulus"].native, numbers["public_exponent"].native
        return rsa.RSAPublicNumbers(exponent, modulus).public_key()
    key = serialization.load_der_public_key(info.dump())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("an unsupported kind of key")
    return key


def _attributes(name: Any) -> list[list[tuple[Any, str]]]:
    """Vendors misuse ASN.1's string types, so only the wide one is told from the rest."""

    def text(attribute: Any) -> str:
        _, _, tag, _, contents, _ = parser.parse(_second_field(attribute))
        encoding = "utf-16-be" if tag == core.BMPString.tag else "utf-8"
        return bytes(contents).decode(encoding, "backslashreplace")

    return [[(attribute["type"], text(attribute)) for attribute in part] for part in name.chosen]


def _name(name: Any) -> _Name:
    parts = _attributes(name)
    text = ", ".join(
        f"{_SHORT_NAMES.get(kind.native, kind.native)}={value}"
        for part in parts
        for kind, value in part
    )
    comparable = tuple(
        frozenset((kind.dotted, " ".join(value.casefold().split())) for kind, value in part)
        for part in parts
    )
    return _Name(text, comparable)


def _describe_tpm(alternative_names: Any) -> dict[str, str]:
    """The chip's maker, model and version. No decision rests on them, so they may be unreadable."""
    try:
        return {
            _TPM_ATTRIBUTES[kind.dotted]: value
            for name in alternative_names["extn_value"].parsed
            if name.name == "directory_name"
            for part in _attributes(name.chosen)
            for kind, value in part
            if kind.dotted in _TPM_ATTRIBUTES
        }
    except _PARSE_ERRORS:
        return {}
