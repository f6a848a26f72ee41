"""What a host shows a broker once: its TPM's endorsement key, and proof that an AK lives beside it.

Where keys and certificates are kept is fixed by the TCG EK Credential Profile.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from attest.errors import BadInput, Problem, Refused, Unavailable
from attest.inputs import decode_certificates
from attest.tpm.certificate import Certificate
from attest.tpm.public import CONFINED, Attribute, TpmPublic, spki_of
from enclave.tpm.binding import describe, load_binding, unreachable

__all__ = ["Endorsement", "activate", "endorsement"]

# Elliptic curves come first: a chip can take a minute to derive an RSA key.
_EK_KINDS = {
    0x01C0000A: "EK-ECC256",
    0x01C00014: "EK-HIGH-ECC256",
    0x01C00016: "EK-HIGH-ECC384",
    0x01C00018: "EK-HIGH-ECC521",
    0x01C00002: "EK-RSA2048",
    0x01C00012: "EK-HIGH-RSA2048",
    0x01C0001C: "EK-HIGH-RSA3072",
    0x01C0001E: "EK-HIGH-RSA4096",
}
_UNCERTIFIED_KIND = "EK-RSA2048"  # the one that cloud providers publish for their machines
_CHAIN_INDICES = range(0x01C00100, 0x01C00200)
_NV_INDICES = range(0x01C00000, 0x01C08000)
_EK_HANDLES = range(0x81010000, 0x81010100)
_AK_HANDLES = range(0x81018000, 0x81020000)  # clear of the handles that other tools assume
_AK_LABEL = b"enclave-runner"


class Endorsement(NamedTuple):
    ek_public: bytes  # TPM2B_PUBLIC
    ek_certificate: bytes | None  # DER; None if it has expired, and on many cloud vTPMs
    ek_chain: list[bytes]  # the intermediate certificates that the TPM holds
    ak_public: bytes  # TPM2B_PUBLIC
    ak_handle: int


def endorsement(tcti: str) -> Endorsement:
    """Find the EK, and find or make our attestation key. It takes one persistent handle."""
    with _connect(tcti) as tpm:
        with tpm.transient():
            _, ek_public, certificate = tpm.find_ek()
        ak_handle, ak_public = tpm.persist_ak()
        # Nobody renews an EK certificate. Without one, the owner can still approve the host.
        der = certificate.der if certificate and datetime.now(UTC) < certificate.not_after else None
        return Endorsement(ek_public, der, tpm.read_chain(), ak_public, ak_handle)


def activate(
    tcti: str, endorsement: Endorsement, credential_blob: bytes, encrypted_secret: bytes
) -> bytes:
    """Recover the secret that `attest.tpm.make_credential` wrapped for this EK and AK."""
    with _connect(tcti) as tpm, tpm.transient():
        return tpm.activate(endorsement.ak_handle, credential_blob, encrypted_secret)


@contextmanager
def _connect(tcti: str) -> Iterator["_Tpm"]:
    load_binding()  # says what to install if it is missing
    import tpm2_pytss as tss
    import tpm2_pytss.utils

    try:
        esys = tss.ESAPI(tcti)
    except tss.TSS2_Exception as error:
        raise unreachable(tcti, error.rc) from None
    with esys:
        try:
            yield _Tpm(tpm2_pytss, esys)
        except tss.TSS2_Exception as error:
            raise Unavailable(
                f"The TPM failed during enrolment: {describe(error.rc)}.", _remedy(tss, error.error)
            ) from None


def _remedy(tss: Any, code: int) -> str:
    locked = "Enrolment needs the TPM's owner and endorsement passwords to be empty."
    return {
        tss.TPM2_RC.BAD_AUTH: locked,
        tss.TPM2_RC.AUTH_FAIL: locked,
        tss.TPM2_RC.LOCKOUT: "Wait for the lockout to end, or run `tpm2_dictionarylockout -c`.",
        tss.TPM2_RC.NV_SPACE: "The TPM has no room for another key. List them with "
        "`tpm2_getcap handles-persistent`, and remove an unused one with `tpm2_evictcontrol`.",
    }.get(code, "`enclave doctor` checks this machine's TPM support.")


class _Tpm:
    def __init__(self, tss: Any, esys: Any) -> None:
        self._tss = tss
        self._esys = esys
        self._loaded = ExitStack()

    def transient(self) -> ExitStack:
        """Unloads the keys and sessions of a block. A TPM has room for as few as three."""
        return self._loaded

    def find_ek(self) -> tuple[Any, bytes, Certificate | None]:
        """The first EK that matches its certificate or, failing that, one without."""
        kept = [self._open(handle) for handle in self._handles(_EK_HANDLES)]
        kept = [(key, public) for key, public in kept if _ek_spki(public)]
        for kind, certificate in self._ek_certificates():
            wanted = spki_of(certificate.key)
            for key, public in kept:
                if _ek_spki(public) == wanted:
                    return key, public, certificate
            key, public = self._derive_ek(kind)
            if _ek_spki(public) == wanted:
                return key, public, certificate
            self._loaded.close()  # the certificate is stale, as after a change of seed
        key, public = kept[0] if kept else self._derive_ek(_UNCERTIFIED_KIND)
        return key, public, None

    def read_chain(self) -> list[bytes]:
        """The certificates run on from one index to the next."""
        stored = b"".join(map(self._read_nv, self._handles(_CHAIN_INDICES)))
        with suppress(Problem):  # then the broker must know the intermediates itself
            return decode_certificates(stored, "the EK's chain")
        return []

    def persist_ak(self) -> tuple[int, bytes]:
        """The AK is a primary key, so the TPM derives the same one each time that it is asked."""
        tss = self._tss
        # It has no password to guess, so NO_DA costs nothing and keeps it usable in a lockout.
        attributes = CONFINED | Attribute.SIGN | Attribute.USER_WITH_AUTH | Attribute.NO_DA
        template = tss.TPM2B_PUBLIC.parse(
            "ecc256:ecdsa-sha256:null", objectAttributes=int(attributes)
        )
        template.publicArea.unique.ecc.x = _AK_LABEL
        with self.transient():
            key, public = self._derive(template)
            taken = self._handles(_AK_HANDLES)
            for handle in taken:
                if self._open(handle)[1] == public:
                    return handle, public
            free = next(handle for handle in _AK_HANDLES if handle not in taken)
            self._esys.evict_control(tss.ESYS_TR.OWNER, key, free)
            return free, public

    def activate(self, ak_handle: int, credential_blob: bytes, encrypted_secret: bytes) -> bytes:
        tss = self._tss
        try:
            blob, _ = tss.TPM2B_ID_OBJECT.unmarshal(credential_blob)
            secret, _ = tss.TPM2B_ENCRYPTED_SECRET.unmarshal(encrypted_secret)
        except tss.TSS2_Exception:
            raise BadInput("The broker's challenge is not a TPM credential.") from None
        ak, _ = self._open(ak_handle)
        ek, public, _ = self.find_ek()
        session = self._authorise_ek(TpmPublic.parse(public))
        try:
            return bytes(self._esys.activate_credential(ak, ek, blob, secret, session2=session))
        except tss.TSS2_Exception as error:
            if not error.parameter:
                raise
            raise Refused(
                "activation-failed",
                f"The challenge was not made for this TPM's keys: {describe(error.rc)}.",
                "Start the enrolment again.",
            ) from None

    def _authorise_ek(self, ek: TpmPublic) -> Any:
        """An EK of the low range takes a policy session, and one of the high range a password."""
        tss = self._tss
        if Attribute.USER_WITH_AUTH in ek.attributes:
            return tss.ESYS_TR.PASSWORD
        session = self._esys.start_auth_session(
            tss.ESYS_TR.NONE,
            tss.ESYS_TR.NONE,
            tss.TPM2_SE.POLICY,
            None,
            tss.TPM2_ALG.parse(ek.name_hash),
        )
        self._loaded.callback(self._esys.flush_context, session)
        self._esys.policy_secret(tss.ESYS_TR.ENDORSEMENT, session, expiration=0)
        return session

    def _ek_certificates(self) -> Iterator[tuple[str, Certificate]]:
        present = self._handles(_NV_INDICES)
        for index, kind in _EK_KINDS.items():
            if index in present:
                try:
                    yield kind, Certificate.parse(self._read_nv(index), "the EK certificate")
                except Refused:
                    continue  # an index that was set aside and never filled

    def _derive_ek(self, kind: str) -> tuple[Any, bytes]:
        utils = self._tss.utils
        _, template = utils.create_ek_template(kind, utils.NVReadEK(self._esys))
        return self._derive(template)

    def _derive(self, template: Any) -> tuple[Any, bytes]:
        key, public, *_ = self._esys.create_primary(None, template, self._tss.ESYS_TR.ENDORSEMENT)
        self._loaded.callback(self._esys.flush_context, key)
        return key, public.marshal()

    def _open(self, handle: int) -> tuple[Any, bytes]:
        key = self._esys.tr_from_tpmpublic(handle)
        return key, self._esys.read_public(key)[0].marshal()

    def _read_nv(self, index: int) -> bytes:
        try:
            return bytes(self._tss.utils.NVReadEK(self._esys)(index))
        except self._tss.TSS2_Exception as error:
            if error.error != self._tss.TPM2_RC.NV_UNINITIALIZED:
                raise
            return b""

    def _handles(self, span: range) -> list[int]:
        found: list[int] = []
        more = True
        while more:
            first = found[-1] + 1 if found else span.start
            more, answer = self._esys.get_capability(self._tss.TPM2_CAP.HANDLES, first, 64)
            found += map(int, answer.data.handles)
        return [handle for handle in found if handle in span]


def _ek_spki(public: bytes) -> bytes | None:
    """The key in a public area, if it is one that could be an EK."""
    with suppress(Refused):
        parsed = TpmPublic.parse(public)
        parsed.require_endorsement_key()
        return parsed.spki
    return None
