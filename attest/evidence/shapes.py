"""How names and digests are typed, in a policy or a command. A TEE's own keys use these too."""

from typing import Any

from attest.base.documents import ListOf, Place, Scalar, Shape, text
from attest.evidence.messages import NAME_PATTERN

MAX_ITEMS = 4096


class Several(ListOf):
    """A list, or one value that stands for a list of one."""

    def __init__(self, item: Shape) -> None:
        super().__init__(item, MAX_ITEMS)

    def read(self, value: object, place: Place) -> tuple[Any, ...]:
        return super().read(value if isinstance(value, list) else [value], place)


def hex_digits(digits: int) -> Scalar:
    """Hex of a fixed length, in either case. It reads as lower case."""
    return text(
        lambda typed: typed.strip().lower().removeprefix("0x"),
        pattern=rf"\s*(?:0[xX])?[0-9a-fA-F]{{{digits}}}\s*",
        remedy=f"Copy all {digits} hex digits.",
    )


NAME = text(pattern=NAME_PATTERN, remedy="Use letters, digits, `.`, `_` and `-`.")
DIGEST = hex_digits(64)
PPID = hex_digits(32)
# A VCEK's hardware id has 128 digits, or 16 on Turin, whose reports pad it with zeros.
PLATFORM = text(
    lambda typed: typed.strip().lower().removeprefix("0x").removesuffix("0" * 112),
    pattern=r"\s*(?:0[xX])?(?:[0-9a-fA-F]{16}|[0-9a-fA-F]{32}|[0-9a-fA-F]{128})\s*",
    remedy="Copy all 32 hex digits of a PPID, or all 128 of an AMD chip's id (16 on Turin).",
)
JOB = hex_digits(32)  # its id, or a lease's
