"""Reads the state of Secure Boot from the events of PCR 7.

Whoever controls the operating system can extend PCR 7 further, and can rewrite the type and the
data of any event without upsetting the replay. So hiding the firmware's events and appending
others must not work. Firmware measures its configuration and then a separator, before it runs
anything else. We therefore read from the start of the PCR up to that separator, skip nothing, and
know each event by data that its digest covers, never by its type.

Firmware measures the variable again if it changes later in the boot, as when someone deletes the
platform key in the setup menu. Such an event can be disguised, but its digest is a constant.
"""

import struct
from collections.abc import Collection, Sequence

from attest.tpm.events import Event
from attest.tpm.structures import digest

SECURE_BOOT_PCR = 7

_DRIVER_CONFIG = 0x80000001
_SEPARATOR_BYTES = 4
_SEPARATORS = (b"\x00" * 4, b"\xff" * 4)  # any other value reports an error in the firmware
_DEBUGGER = b"UEFI Debug Mode"

# UEFI_VARIABLE_DATA is a GUID, the lengths of the name and of the value, the name and the value.
_GUID = bytes.fromhex("61dfe48bca93d211aa0d00e098032b8c")  # EFI_GLOBAL_VARIABLE
_NAME = "SecureBoot".encode("utf-16-le")
_NAME_OFFSET = 32
_HEADER = _GUID + struct.pack("<QQ", len(_NAME) // 2, 1) + _NAME
_STATES = {_HEADER + b"\x00": False, _HEADER + b"\x01": True}
_ABSENT = _GUID + struct.pack("<QQ", len(_NAME) // 2, 0) + _NAME
_CONTRADICTIONS = (_HEADER + b"\x00", _ABSENT, _DEBUGGER, _DEBUGGER + b"\x00")


def secure_boot_state(events: Sequence[Event], banks: Collection[str]) -> bool | None:
    """What every one of `banks` shows, or None if that is not one clear answer."""
    answers = {_state_in_bank(events, bank) for bank in banks}
    return answers.pop() if len(answers) == 1 else None


def _state_in_bank(events: Sequence[Event], bank: str) -> bool | None:
    measured = [event for event in events if event.pcr == SECURE_BOOT_PCR and event.extends(bank)]
    state = _state_at_separator(measured, bank)
    contradictions = {digest(bank, data) for data in _CONTRADICTIONS}
    if state and any(event.digests[bank] in contradictions for event in measured):
        return None
    return state


def _state_at_separator(measured: Sequence[Event], bank: str) -> bool | None:
    readings: list[Event] = []
    for event in measured:
        data = event.untrusted_data
        if not event.data_is_covered(bank) or data.startswith(_DEBUGGER):
            return None
        if len(data) == _SEPARATOR_BYTES:
            return _sole_state(readings) if data in _SEPARATORS else None
        if data.startswith(_GUID) and data.startswith(_NAME, _NAME_OFFSET):
            readings.append(event)
    return None


def _sole_state(readings: Sequence[Event]) -> bool | None:
    # The type proves nothing, but a wrong one shows that the log was tampered with.
    if len(readings) != 1 or readings[0].untrusted_type != _DRIVER_CONFIG:
        return None
    return _STATES.get(readings[0].untrusted_data)
