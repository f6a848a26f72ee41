"""Quotes a TPM's PCRs, in the shape of KBS's TPM evidence."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from attest.base.files import read_limited
from attest.errors import BadInput, Problem, Unavailable
from attest.tpm import MAX_EVENT_LOG_BYTES, MAX_STRUCTURE_BYTES, TpmPublic, replay_event_log
from attest.tpm.eventlog import UnverifiedEventLog
from attest.tpm.quote import parse_tpm_quote
from attest.tpm.structures import PCR_COUNT
from attest.wire.encoding import b64
from enclave.host.tpm import HARDWARE_TCTI
from enclave.host.tpm.binding import describe, load_binding, unreachable

FIRMWARE_LOG = Path("/sys/kernel/security/tpm0/binary_bios_measurements")
MAX_QUALIFYING_BYTES = 32  # every TPM takes this much

_FIRST_CHIP = ("device", "device:/dev/tpm0", HARDWARE_TCTI)  # the one whose log that is
_ATTEMPTS = 8
_ALL_PCRS = (1 << PCR_COUNT) - 1
_ENROL_AGAIN = "If the TPM was cleared or replaced, run `enclave enrol` again."


class TpmQuoter:
    """Holds a connection to a TPM. Calls block, and may come from any thread."""

    def __init__(self, tcti: str, ak_handle: int) -> None:
        self._lock = threading.Lock()
        self.tcti = tcti
        self._ak_handle = ak_handle
        self._closed = False
        self._pcrs: list[bytes] = []  # as last read
        self._session: _Session | None = None
        self._firmware_log: UnverifiedEventLog | None = None
        if tcti in _FIRST_CHIP:
            with suppress(Problem):  # then only a policy that asks for Secure Boot refuses the host
                log = read_limited(FIRMWARE_LOG, MAX_EVENT_LOG_BYTES, "the event log")
                self._firmware_log = replay_event_log(log)
        with self._connected():
            pass  # so that a missing TPM or key shows before anything is started

    def quote(self, qualifying_data: bytes) -> dict[str, Any]:
        """Sign `qualifying_data` and all 24 SHA-256 PCRs."""
        if len(qualifying_data) > MAX_QUALIFYING_BYTES:
            raise BadInput(f"A TPM quote binds at most {MAX_QUALIFYING_BYTES} bytes.")
        with self._connected() as session:
            message, signature, pcrs = self._quote_with_values(session, qualifying_data)
            evidence: dict[str, Any] = {"ak_public": b64(self._ak_spki)}
        evidence["tpm_quote"] = {
            "signature": b64(signature),
            "message": b64(message),
            "pcrs": [value.hex() for value in pcrs],
        }
        current = {"sha256": dict(enumerate(pcrs))}
        if self._firmware_log and (log := self._firmware_log.explaining(current)):
            evidence["event_log"] = b64(log)
        return evidence

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    @contextmanager
    def _connected(self) -> Iterator["_Session"]:
        with self._lock:
            if self._closed:
                raise Unavailable("The connection to the TPM has been closed.")
            try:
                if self._session is None:
                    self._session = _Session(self.tcti)
                    self._ak, public = self._session.open_key(self._ak_handle)
                    self._ak_spki = TpmPublic.parse(public).spki
                yield self._session
            except BaseException:
                self._disconnect()  # after a failed exchange, the library refuses every other
                raise

    def _disconnect(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def _quote_with_values(
        self, session: "_Session", data: bytes
    ) -> tuple[bytes, bytes, list[bytes]]:
        """A quote holds only a digest of the PCRs, and the kernel may extend one at any moment.

        Reading them takes three commands, so the last values serve for as long as they fit it.
        """
        for _ in range(_ATTEMPTS):
            message, signature = session.quote(self._ak, data)
            signed = parse_tpm_quote(message).pcr_digest
            if not self._pcrs or _digest(self._pcrs) != signed:
                self._pcrs = session.read_pcrs()
            if _digest(self._pcrs) == signed:
                return message, signature, self._pcrs
        raise Unavailable(
            f"The TPM's PCRs changed during each of {_ATTEMPTS} attempts to quote them.",
            "Try again when the machine is quieter, or narrow its IMA policy.",
        )


def _digest(pcrs: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join(pcrs)).digest()


class _Session:
    """The few calls of the TSS Enhanced System API that a quote takes."""

    def __init__(self, tcti: str) -> None:
        binding = load_binding()
        self._ffi, self._lib = ffi, lib = binding.ffi, binding.lib
        self._no_sessions = (lib.ESYS_TR_NONE,) * 3
        self._password = (lib.ESYS_TR_PASSWORD, lib.ESYS_TR_NONE, lib.ESYS_TR_NONE)
        self._tcti = ffi.new("TSS2_TCTI_CONTEXT **")
        self._esys = ffi.new("ESYS_CONTEXT **")
        code = lib.Tss2_TctiLdr_Initialize(tcti.encode(), self._tcti)
        if code := code or lib.Esys_Initialize(self._esys, self._tcti[0], ffi.NULL):
            self.close()
            raise unreachable(tcti, code)

    def close(self) -> None:
        if self._esys[0]:
            self._lib.Esys_Finalize(self._esys)
        if self._tcti[0]:
            self._lib.Tss2_TctiLdr_Finalize(self._tcti)

    def open_key(self, handle: int) -> tuple[int, bytes]:
        """The library's reference to a persistent key, and the key's TPM2B_PUBLIC."""
        key, unwanted = self._ffi.new("ESYS_TR *"), self._ffi.NULL
        action = f"find the attestation key at {handle:#x}"
        self._call(action, "TR_FromTPMPublic", handle, *self._no_sessions, key)
        with self._output("TPM2B_PUBLIC") as public:
            self._call(action, "ReadPublic", key[0], *self._no_sessions, public, unwanted, unwanted)
            return key[0], self._marshal("TPM2B_PUBLIC", public[0])

    def read_pcrs(self) -> list[bytes]:
        values: list[bytes] = []
        unwanted = self._ffi.NULL
        while len(values) < PCR_COUNT:  # a TPM returns the lowest eight or so at a time
            rest = self._selection(_ALL_PCRS >> len(values) << len(values))
            with self._output("TPML_DIGEST") as read:
                arguments = (*self._no_sessions, rest, unwanted, unwanted, read)
                self._call("read its PCRs", "PCR_Read", *arguments)
                digests = read[0].digests[0 : read[0].count]
                values += [self._ffi.buffer(each.buffer, each.size)[:] for each in digests]
                if not read[0].count:
                    raise Unavailable(
                        "The TPM's SHA-256 PCR bank is not active.",
                        "Turn it on in the firmware's TPM settings.",
                    )
        return values

    def quote(self, key: int, qualifying_data: bytes) -> tuple[bytes, bytes]:
        data = self._ffi.new("TPM2B_DATA *", [len(qualifying_data), qualifying_data])
        keys_own_scheme = self._ffi.new("TPMT_SIG_SCHEME *", {"scheme": self._lib.TPM2_ALG_NULL})
        request = (key, *self._password, data, keys_own_scheme, self._selection(_ALL_PCRS))
        with self._output("TPM2B_ATTEST") as quoted, self._output("TPMT_SIGNATURE") as signature:
            self._call("make a quote", "Quote", *request, quoted, signature)
            message = self._ffi.buffer(quoted[0].attestationData, quoted[0].size)[:]
            return message, self._marshal("TPMT_SIGNATURE", signature[0])

    def _selection(self, bitmap: int) -> Any:
        chosen = bitmap.to_bytes(PCR_COUNT // 8, "little")
        bank = {"hash": self._lib.TPM2_ALG_SHA256, "sizeofSelect": len(chosen), "pcrSelect": chosen}
        return self._ffi.new("TPML_PCR_SELECTION *", {"count": 1, "pcrSelections": [bank]})

    def _call(self, action: str, function: str, *arguments: object) -> None:
        if code := getattr(self._lib, f"Esys_{function}")(self._esys[0], *arguments):
            raise Unavailable(f"The TPM could not {action}: {describe(code)}.", _ENROL_AGAIN)

    @contextmanager
    def _output(self, kind: str) -> Iterator[Any]:
        """A place for a result that the library allocates and we must free."""
        pointer = self._ffi.new(f"{kind} **")
        try:
            yield pointer
        finally:
            self._lib.Esys_Free(pointer[0])

    def _marshal(self, kind: str, value: Any) -> bytes:
        buffer, size = self._ffi.new("uint8_t[]", MAX_STRUCTURE_BYTES), self._ffi.new("size_t *")
        if code := getattr(self._lib, f"Tss2_MU_{kind}_Marshal")(value, buffer, len(buffer), size):
            raise Unavailable(f"The TPM returned an unusable {kind}: {describe(code)}.")
        return bytes(self._ffi.buffer(buffer, size[0]))
