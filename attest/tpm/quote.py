"""Verifies a TPM2_Quote. To accept one, all of this must hold:

1. The attestation key signed the message.
2. The message starts with TPM_GENERATED_VALUE. A restricted key signs any other message for
   anyone who asks.
3. It is a quote, and not another kind of attestation whose fields the caller can choose.
4. It carries the verifier's nonce, so it is no replay.
5. The PCR values, in the selection that the TPM signed, hash to the digest that it signed. The
   sender's own idea of which PCRs it sends plays no part, and the others are dropped.
6. Nothing that is believed rests on SHA-1, unless the caller allows that.
7. An event log, if there is one, replays to the quoted values.

That the key is a TPM's, and whose, is settled at enrolment: see `ek` and `credential`.
"""

import hmac
from contextlib import suppress
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from attest.errors import Refused
from attest.tpm import structures
from attest.tpm.eventlog import replay_event_log
from attest.tpm.public import TpmKey, is_signed
from attest.tpm.structures import BANKS, HASHES, Algorithm, Pcrs, Reader, digest, sized

_TPM_GENERATED = b"\xffTCG"
_ATTEST_QUOTE = 0x8018
_CLOCK_AND_FIRMWARE_BYTES = 17 + 8
_MALFORMED = "malformed-tpm-quote"


class VerifiedTpmQuote(NamedTuple):
    """What an attestation key signed, for the verifier's nonce."""

    pcrs: Pcrs  # only those that the TPM signed
    secure_boot: bool | None  # None unless an event log proves it one way or the other


class UnverifiedTpmQuote(NamedTuple):
    """What a TPMS_ATTEST says. Anyone can write one."""

    nonce: bytes
    selection: list[tuple[str, int]]  # banks and indices, in the order in which they were hashed
    pcr_digest: bytes


def verify_tpm_quote(
    message: bytes,
    signature: bytes,
    *,
    ak: PublicKeyTypes,
    nonce: bytes,
    pcrs: Pcrs,
    event_log: bytes | None = None,
    allow_sha1: bool = False,
) -> VerifiedTpmQuote:
    """Check a TPMS_ATTEST and its TPMT_SIGNATURE, or raise Refused."""
    message = structures.without_size_prefix(message)
    hash_name = _check_signature(message, signature, ak)  # 1
    quote = parse_tpm_quote(message)  # 2, 3
    if not hmac.compare_digest(quote.nonce, nonce):  # 4
        raise Refused(
            "tpm-nonce",
            f"The TPM quote is for the nonce {quote.nonce.hex() or '(empty)'}, "
            f"not {nonce.hex() or '(empty)'}.",
            "It answers another challenge. Ask for a fresh quote.",
        )
    quoted = _check_pcrs(quote, hash_name, pcrs)  # 5
    if not allow_sha1:  # 6
        quoted.pop("sha1", None)
        if hash_name == "sha1" or not quoted:
            raise structures.weak_hash("The TPM quote")
    if event_log is None:
        return VerifiedTpmQuote(quoted, None)
    return VerifiedTpmQuote(quoted, replay_event_log(event_log).check_against(quoted))  # 7


def parse_tpm_quote(message: bytes) -> UnverifiedTpmQuote:
    """Read a TPMS_ATTEST without checking its signature, or raise Refused."""
    reader = Reader(message, _MALFORMED, "the TPM quote")
    if reader.take(4) != _TPM_GENERATED:
        raise Refused(
            "not-a-tpm-quote",
            "The message lacks the magic number with which a TPM marks its own statements.",
        )
    if (kind := reader.number(2)) != _ATTEST_QUOTE:
        raise Refused(
            "not-a-tpm-quote", f"The message is a TPM statement of type {kind:#06x}, not a quote."
        )
    reader.sized()  # the signer's qualified name
    nonce = reader.sized()
    reader.take(_CLOCK_AND_FIRMWARE_BYTES)
    selection = reader.selection()
    pcr_digest = reader.sized()
    reader.finish()
    return UnverifiedTpmQuote(nonce, selection, pcr_digest)


def framed_signature(signature: bytes, message: bytes, ak: TpmKey) -> bytes:
    """Make a TPMT_SIGNATURE of a plain one, RSA or DER ECDSA. Any other stays as it is."""
    schemes, parts = [Algorithm.RSASSA, Algorithm.RSAPSS], []
    width = (ak.key_size + 7) // 8
    if isinstance(ak, ec.EllipticCurvePublicKey):
        schemes = [Algorithm.ECDSA]
        with suppress(ValueError, OverflowError):
            parts = [number.to_bytes(width) for number in utils.decode_dss_signature(signature)]
    elif len(signature) == width:
        parts = [signature]
    if not parts:
        return signature
    # It names neither padding nor hash, but the TPM made the PCR digest with the same hash.
    message = structures.without_size_prefix(message)
    size = len(parse_tpm_quote(message).pcr_digest)
    readings = [
        scheme.to_bytes(2) + identifier.to_bytes(2) + b"".join(map(sized, parts))
        for identifier, name in BANKS.items()
        if HASHES[name].digest_size == size
        for scheme in schemes
    ]
    for reading in readings:
        with suppress(Refused):
            _check_signature(message, reading, ak)
            return reading
    return readings[0] if readings else signature


def _check_signature(message: bytes, signature: bytes, ak: PublicKeyTypes) -> str:
    """Return the name of the signature's hash, which is also that of the PCR digest."""
    reader = Reader(signature, _MALFORMED, "the TPM quote's signature")
    scheme = reader.number(2)
    if scheme not in (Algorithm.ECDSA, Algorithm.RSASSA, Algorithm.RSAPSS):
        raise reader.malformed("it is not a TPMT_SIGNATURE made with ECDSA, RSASSA or RSA-PSS")
    hash_name = reader.hash_name()
    value = reader.sized()
    if scheme == Algorithm.ECDSA:
        value = utils.encode_dss_signature(int.from_bytes(value), int.from_bytes(reader.sized()))
    reader.finish()
    if not is_signed(ak, scheme, hash_name, value, message):
        raise Refused(
            "tpm-signature",
            "The TPM quote's signature does not verify under the attestation key.",
            "The quote was changed, or another key signed it.",
        )
    return hash_name


def _check_pcrs(
    quote: UnverifiedTpmQuote, hash_name: str, pcrs: Pcrs
) -> dict[str, dict[int, bytes]]:
    if not quote.selection:
        raise Refused(
            "pcr-mismatch", "The TPM quote covers no PCR.", "Quote a bank that the TPM has active."
        )
    quoted: dict[str, dict[int, bytes]] = {}
    for bank, index in quote.selection:
        value = pcrs.get(bank, {}).get(index, b"")
        # With free lengths, bytes could move from one PCR to the next under the same digest.
        if len(value) != HASHES[bank].digest_size:
            raise Refused(
                "pcr-mismatch",
                f"The TPM quote covers PCR {bank}:{index}, "
                f"but no value of {HASHES[bank].digest_size} bytes was given for it.",
                "Give the value of every PCR that was quoted.",
            )
        quoted.setdefault(bank, {})[index] = value
    values = b"".join(quoted[bank][index] for bank, index in quote.selection)
    if digest(hash_name, values) != quote.pcr_digest:
        raise Refused(
            "pcr-mismatch",
            "The PCR values are not the ones whose digest the TPM signed.",
            "They were changed, or read at another time than the quote.",
        )
    return quoted
