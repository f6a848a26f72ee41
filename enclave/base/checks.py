"""One finding of `enclave doctor`."""

import msgspec


class Check(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    detail: str  # what was found or, if not ok, the cause
    remedy: str = ""
