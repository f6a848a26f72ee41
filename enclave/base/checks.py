"""One finding of `enclave doctor`."""

import msgspec


class Check(msgspec.Struct, frozen=True):
    """What was checked, whether it is usable, and what to do if it is not."""

    name: str
    ok: bool
    detail: str  # what was found or, if not ok, the cause
    remedy: str = ""
