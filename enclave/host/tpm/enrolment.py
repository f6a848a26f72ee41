"""What a host shows a broker once: its TPM's endorsement key, and proof that an AK lives beside it.

Where keys and certificates are kept is fixed by the TCG EK Credential Profile.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from attest.base.inputs import decode_certificates
from attest.errors import BadInput, Problem, Refused, Unavailable
from attest.tpm import MAX_INTERMEDIATES
from attest.tpm.certificate import Certificate
from attest.tpm.public import CONFINED, Attribute, TpmPublic, spki_of
from enclave.host.tpm.binding import describe, load_binding, unreachable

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

_Ek = tuple[Any, bytes, Certificate | None]  # the loaded key, its TPM2B_PUBLIC and its certificate


class Endorsement(NamedTuple):
    """A TPM's endorsement key (EK), and the attestation key (AK) that lives beside it."""

    ek_public: bytes  # TPM2B_PUBLIC
    ek_certificate: bytes | None  # DER; None if it has expired, and on many cloud vTPMs
    ek_chain: list[bytes]  # the intermediate certificates that the TPM holds
    ak_public: bytes  # TPM2B_PUBLIC
    ak_handle: int


def endorsement(tcti: str, tried: Collection[Endorsement] = ()) -> Endorsement | None:
    """Find an EK, and find or make our attestation key, which takes one persistent handle.

    A broker may trust only one of a TPM's EKs. After those `tried` comes the next that has a
    certificate, or else None.
    """
    besides = [_ek_spki(each.ek_public) for each in tried]
    with _connect(tcti) as tpm:
        with tpm.transient:
            found = tpm.find_certified_ek(lambda key: key not in besides)
            if tried and not found:
                return None
            _, ek_public, certificate = found or tpm.find_uncertified_ek()
        ak_handle, ak_public = tpm.persist_ak()
        # Nobody renews an EK certificate. Without one, the owner can still approve the host.
        der = certificate.der if certificate and datetime.now(UTC) < certificate.not_after else None
        return Endorsement(ek_public, der, tpm.read_chain(), ak_public, ak_handle)


def activate(
    tcti: str, endorsement: Endorsement, credential_blob: bytes, encrypted_secret: bytes
) -> bytes:
    """Recover the secret that `attest.tpm.make_credential` wrapped for this EK and AK."""
    with _connect(tcti) as tpm, tpm.transient:
        return tpm.activate(endorsement, credential_blob, encrypted_secret)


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
        self._tss, self._esys = tss, esys
        # Unloads the keys and sessions of a `with` block. A TPM has room for as few as three.
        self.transient = ExitStack()

    def find_certified_ek(self, suits: Callable[[object], bool] = lambda _: True) -> _Ek | None:
        """The first EK that matches its certificate, and whose key `suits`."""
        present = self._handles(_NV_INDICES)
        for index, kind in _EK_KINDS.items():
            if index not in present:
                continue
            try:
                certificate = Certificate.parse(self._read_nv(index), "the EK certificate")
            except Refused:
                continue  # an index that was set aside and never filled
            wanted = spki_of(certificate.key)
            if suits(wanted) and (found := self._load_ek(kind, wanted)):
                return *found, certificate
        return None

    def find_uncertified_ek(self) -> _Ek:
        """A persistent EK, or else the standard one."""
        key, public = next(iter(self._persistent_eks()), None) or self._derive_ek(_UNCERTIFIED_KIND)
        return key, public, None

    def _load_ek(self, kind: str, wanted: bytes | None) -> tuple[Any, bytes] | None:
        for key, public in self._persistent_eks():
            if _ek_spki(public) == wanted:
                return key, public
        key, public = self._derive_ek(kind)
        if _ek_spki(public) == wanted:
            return key, public
        self.transient.close()  # the certificate is stale, as after a change of seed
        return None

    def _persistent_eks(self) -> list[tuple[Any, bytes]]:
        kept = [self._open(handle) for handle in self._handles(_EK_HANDLES)]
        return [(key, public) for key, public in kept if _ek_spki(public)]

    def read_chain(self) -> list[bytes]:
        """The certificates run on from one index to the next."""
        stored = b"".join(map(self._read_nv, self._handles(_CHAIN_INDICES)))
        with suppress(Problem):  # then the broker must know the intermediates itself
            return decode_certificates(stored, "the EK's chain")[:MAX_INTERMEDIATES]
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
        with self.transient:
            key, public = self._derive(template)
            taken = self._handles(_AK_HANDLES)
            for handle in taken:
                if self._open(handle)[1] == public:
                    return handle, public
            free = next(handle for handle in _AK_HANDLES if handle not in taken)
            self._esys.evict_control(tss.ESYS_TR.OWNER, key, free)
            return free, public

    def activate(self, keys: Endorsement, credential_blob: bytes, encrypted_secret: bytes) -> bytes:
        tss = self._tss
        try:
            blob, _ = tss.TPM2B_ID_OBJECT.unmarshal(credential_blob)
            secret, _ = tss.TPM2B_ENCRYPTED_SECRET.unmarshal(encrypted_secret)
        except tss.TSS2_Exception:
            raise BadInput("The broker's challenge is not a TPM credential.") from None
        ak, _ = self._open(keys.ak_handle)
        wanted = _ek_spki(keys.ek_public)
        ek, *_ = self.find_certified_ek(lambda key: key == wanted) or self.find_uncertified_ek()
        session = self._authorise_ek(TpmPublic.parse(keys.ek_public))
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
        no_key, digest = tss.ESYS_TR.NONE, tss.TPM2_ALG.parse(ek.name_hash)
        session = self._esys.start_auth_session(no_key, no_key, tss.TPM2_SE.POLICY, None, digest)
        self.transient.callback(self._esys.flush_context, session)
        self._esys.policy_secret(tss.ESYS_TR.ENDORSEMENT, session, expiration=0)
        return session

    def _derive_ek(self, kind: str) -> tuple[Any, bytes]:
        utils = self._tss.utils

        def read(index: int) -> bytes:
            if data := self._read_nv(index):
                return data
            raise utils.NoSuchIndex(index)

        _, template = utils.create_ek_template(kind, read)
        return self._derive(template)

    def _derive(self, template: Any) -> tuple[Any, bytes]:
        key, public, *_ = self._esys.create_primary(None, template, self._tss.ESYS_TR.ENDORSEMENT)
        self.transient.callback(self._esys.flush_context, key)
        return key, public.marshal()

    def _open(self, handle: int) -> tuple[Any, bytes]:
        key = self._esys.tr_from_tpmpublic(handle)
        return key, self._esys.read_public(key)[0].marshal()

    def _read_nv(self, index: int) -> bytes:
        """Nothing, if the index is absent, was never written, or is not ours to read."""
        tss = self._tss
        if not self._handles(range(index, index + 1)):
            return b""
        public, _ = self._esys.nv_read_public(self._esys.tr_from_tpmpublic(index))
        flags, known = int(public.nvPublic.attributes), tss.TPMA_NV
        if not flags & known.WRITTEN or flags & known.READLOCKED:
            return b""
        read = partial(tss.utils.NVReadEK, self._esys)
        if flags & known.OWNERREAD:  # first, as a wrong guess here never counts towards a lockout
            try:
                return bytes(read(tss.ESYS_TR.OWNER)(index))
            except tss.TSS2_Exception:
                if not flags & known.AUTHREAD:
                    raise
        return bytes(read()(index)) if flags & known.AUTHREAD else b""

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
