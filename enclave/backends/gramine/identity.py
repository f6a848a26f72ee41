"""What SGX says of an enclave in its quotes."""

import msgspec


class Enclave(msgspec.Struct, frozen=True, kw_only=True):
    mrenclave: str
    mrsigner: str
    product: int
    svn: int
