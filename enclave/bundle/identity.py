"""What identifies a bundle that runs in SGX."""

import msgspec


class Enclave(msgspec.Struct, frozen=True, kw_only=True):
    """The identity of an SGX enclave, as its quotes state it."""

    mrenclave: str
    mrsigner: str
    product: int
    svn: int
