"""A receipt as a file: an in-toto v1 statement in a DSSE envelope that the broker signs."""

from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.text import as_text
from attest.errors import BadInput, Refused, other_format
from attest.identity import BrokerIdentity
from attest.receipts.dsse import Envelope
from attest.receipts.model import FORMAT, MAX_RECEIPT_BYTES, Receipt
from attest.wire.keys import from_jwk

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = f"urn:enclave-runner:receipt:v{FORMAT}"

_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)


class _Subject(msgspec.Struct):
    name: str
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename={"kind": "_type", "predicate_type": "predicateType"}):
    kind: str
    subject: list[_Subject]
    predicate_type: str
    predicate: dict[str, Any]


def sign(receipt: Receipt, key: ec.EllipticCurvePrivateKey) -> bytes:
    """The receipt's file. `key` is the broker's statement key."""
    predicate = msgspec.to_builtins(receipt)
    statement = _Statement(STATEMENT_TYPE, _subjects(receipt), PREDICATE_TYPE, predicate)
    envelope = Envelope.sign(PAYLOAD_TYPE, msgspec.json.encode(statement), key)
    return msgspec.json.encode(envelope) + b"\n"


def open_receipt(data: bytes, broker: BrokerIdentity) -> Receipt:
    """What this broker signed. It takes the broker's word for all: `verify_receipt` does not."""
    statement = _signed_statement(data, broker)
    version = statement.predicate.get("format")
    if (statement.kind, statement.predicate_type, version) != (
        STATEMENT_TYPE,
        PREDICATE_TYPE,
        FORMAT,
    ):
        raise other_format(
            "The receipt", f"{version!r:.20} ({statement.predicate_type!r:.80})", FORMAT
        )
    try:
        receipt = msgspec.convert(statement.predicate, Receipt)
    except _UNREADABLE as error:
        raise _malformed(error) from None
    if statement.subject != _subjects(receipt):
        raise _malformed("its subjects are not its measurement and outputs")
    if (receipt.observed.broker, receipt.observed.simulated) != (
        broker.fingerprint,
        broker.simulated,
    ):
        raise Refused(
            "wrong-broker",
            f"The receipt is from broker {receipt.observed.broker}, not {broker.fingerprint}.",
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
    try:
        payload = envelope.verified_payload(from_jwk(broker.statement_key))
    except ValueError:
        payload = None
    if payload is None:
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


def _subjects(receipt: Receipt) -> list[_Subject]:
    """A statement needs a subject, and not every run has an output."""
    seen = receipt.observed
    code = _Subject(seen.agent, {seen.evidence.verifier.measurement_name: seen.measurement})
    outputs = sorted(receipt.asserted.outputs.items())
    return [code, *(_Subject(path, {"sha256": digest}) for path, digest in outputs)]


def _malformed(why: object) -> Refused:
    return Refused("malformed-receipt", f"The broker signed an unusable receipt: {why!s:.200}.")
