"""A receipt as a file: an in-toto v1 statement in a DSSE envelope that the broker signs."""

import hashlib
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.text import as_text
from attest.errors import BadInput, Refused, other_format
from attest.identity import BrokerIdentity
from attest.receipts.model import FORMAT, MAX_RECEIPT_BYTES, InterimReceipt, Receipt
from attest.tpm.public import spki_of
from attest.wire.encoding import b64, unb64url
from attest.wire.keys import from_jwk

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = f"urn:enclave-runner:receipt:v{FORMAT}"
INTERIM_TYPE = f"urn:enclave-runner:interim-receipt:v{FORMAT}"
MAX_SIGNATURES = 16

_R = TypeVar("_R", Receipt, InterimReceipt)
_TYPES = {Receipt: PREDICATE_TYPE, InterimReceipt: INTERIM_TYPE}
_ECDSA = ec.ECDSA(hashes.SHA256())
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)


class _Signature(msgspec.Struct, frozen=True):
    sig: str
    keyid: str = ""  # a hint that nothing signs, and that we never act on


class Envelope(msgspec.Struct, frozen=True, rename="camel"):
    """DSSE 1.0, in base64. Signatures are ECDSA on P-256, in DER as in-toto's tools expect."""

    payload_type: str
    payload: str
    signatures: Annotated[list[_Signature], msgspec.Meta(max_length=MAX_SIGNATURES)]

    @classmethod
    def sign(cls, payload_type: str, payload: bytes, key: ec.EllipticCurvePrivateKey) -> "Envelope":
        signature = key.sign(_signed_bytes(payload_type, payload), _ECDSA)
        hint = hashlib.sha256(spki_of(key.public_key())).hexdigest()
        return cls(payload_type, b64(payload), [_Signature(b64(signature), hint)])

    def verified_payload(self, jwk: dict[str, str]) -> bytes | None:
        """None unless this key made one of the signatures."""
        with suppress(ValueError):  # a bad key, or bad base64
            key, payload = from_jwk(jwk), _decode(self.payload)
            signed = _signed_bytes(self.payload_type, payload)
            for signature in self.signatures:
                with suppress(InvalidSignature):
                    key.verify(_decode(signature.sig), signed, _ECDSA)
                    return payload
        return None


class _Subject(msgspec.Struct):
    name: str
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename={"kind": "_type", "predicate_type": "predicateType"}):
    kind: str
    subject: list[_Subject]
    predicate_type: str
    predicate: dict[str, Any]


def sign(receipt: Receipt | InterimReceipt, key: ec.EllipticCurvePrivateKey) -> bytes:
    """The receipt's file. `key` is the broker's statement key."""
    predicate = msgspec.to_builtins(receipt)
    statement = _Statement(STATEMENT_TYPE, _subjects(receipt), _TYPES[type(receipt)], predicate)
    envelope = Envelope.sign(PAYLOAD_TYPE, msgspec.json.encode(statement), key)
    return msgspec.json.encode(envelope) + b"\n"


def open_receipt(data: bytes, broker: BrokerIdentity) -> Receipt:
    """What this broker signed. It takes the broker's word for all: `verify_receipt` does not."""
    return _open(data, broker, Receipt)


def open_interim_receipt(data: bytes, broker: BrokerIdentity) -> InterimReceipt:
    """As `open_receipt`. Each of the two refuses the other's kind."""
    return _open(data, broker, InterimReceipt)


def _open(data: bytes, broker: BrokerIdentity, wanted: type[_R]) -> _R:
    statement = _signed_statement(data, broker)
    version, kind = statement.predicate.get("format"), statement.predicate_type
    if (kind, wanted) == (INTERIM_TYPE, Receipt):
        raise Refused(
            "interim-receipt",
            "This is an interim receipt. It says nothing of how the run ended, or of its outputs.",
            "To check it as such, use `enclave verify receipt --interim`.",
        )
    if (kind, wanted) == (PREDICATE_TYPE, InterimReceipt):
        raise Refused("final-receipt", "This is a closed run's receipt.", "Leave out --interim.")
    if (statement.kind, kind, version) != (STATEMENT_TYPE, _TYPES[wanted], FORMAT):
        raise other_format("The receipt", f"{version!r:.20} ({kind!r:.80})", FORMAT)
    try:
        receipt = msgspec.convert(statement.predicate, wanted)
    except _UNREADABLE as error:
        raise _malformed(error) from None
    if statement.subject != _subjects(receipt):
        raise _malformed("its subjects are not its measurement and outputs")
    seen = receipt.observed
    if (seen.broker, seen.simulated) != (broker.fingerprint, broker.simulated):
        raise Refused(
            "wrong-broker",
            f"The receipt is from broker {seen.broker}, not {broker.fingerprint}.",
            "Give the identity.json that `enclave broker init` wrote, unchanged.",
        )
    return receipt


def _signed_statement(data: bytes, broker: BrokerIdentity) -> _Statement:
    """Nothing in the payload is parsed until its signature has passed."""
    if len(data) > MAX_RECEIPT_BYTES:
        raise BadInput(f"The receipt is larger than {MAX_RECEIPT_BYTES:,} bytes.")
    try:
        envelope = msgspec.json.decode(as_text(data, "it"), type=Envelope)
    except (*_UNREADABLE, BadInput) as error:
        raise BadInput(
            f"This is not a receipt, or it is damaged: {str(error.args[0]).rstrip('.'):.200}.",
            "Give the file that `enclave run --receipt` or `enclave broker receipt` wrote.",
        ) from None
    if (payload := envelope.verified_payload(broker.statement_key)) is None:
        raise Refused(
            "receipt-signature",
            f"The receipt does not bear the signature of broker {broker.fingerprint[:16]}.",
            "It was changed after it was signed, or another broker signed it.",
        )
    if envelope.payload_type != PAYLOAD_TYPE:
        raise _malformed("it holds no in-toto statement")
    try:
        return msgspec.json.decode(payload, type=_Statement)
    except _UNREADABLE as error:
        raise _malformed(error) from None


def _subjects(receipt: Receipt | InterimReceipt) -> list[_Subject]:
    """A statement needs a subject, and not every run has an output."""
    seen = receipt.observed
    code = _Subject(seen.agent, {seen.evidence.verifier.measurement_name: seen.measurement})
    outputs = sorted(receipt.asserted.outputs.items()) if isinstance(receipt, Receipt) else []
    return [code, *(_Subject(path, {"sha256": digest}) for path, digest in outputs)]


def _malformed(why: object) -> Refused:
    return Refused("malformed-receipt", f"The broker signed an unusable receipt: {why!s:.200}.")


def _signed_bytes(payload_type: str, payload: bytes) -> bytes:
    """The pre-authentication encoding."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _decode(text: str) -> bytes:
    """Either alphabet, as DSSE demands. Spare bits must be zero, so that no change is silent."""
    return unb64url(text.rstrip("=").replace("+", "-").replace("/", "_"))
