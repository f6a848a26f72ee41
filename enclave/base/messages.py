"""Reads the guest's messages on the host, strictly, by the types in the contract."""

from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from enclave.contract.messages import Message


class MessageDecoder:
    """Reads a line that holds one of `types`, with no missing, unknown or out-of-bounds field."""

    def __init__(self, *types: type[Message[Any]]) -> None:
        self._types: dict[type, tuple[type[Message[Any]], str]] = {}
        union: Any = None
        for message in types:
            hints = get_type_hints(message, include_extras=True)
            kinds = get_args(hints.pop("kind"))
            fields = [
                (name, _bounded(hint), getattr(message, name, msgspec.NODEFAULT))
                for name, hint in hints.items()
            ]
            for kind in kinds:
                struct = msgspec.defstruct(
                    kind, fields, tag_field="kind", tag=kind, forbid_unknown_fields=True
                )
                self._types[struct] = message, kind
                union = union | struct if union else struct
        self._decoder = msgspec.json.Decoder(union)

    def decode(self, line: bytes) -> Message[Any]:
        """Raise ValueError, which says what is wrong, unless the line is such a message."""
        try:
            struct = self._decoder.decode(line)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(str(error)) from None
        message, kind = self._types[type(struct)]
        return message(kind=kind, **msgspec.structs.asdict(struct))


def _bounded(hint: Any) -> Any:
    if get_origin(hint) is not Annotated:
        return hint
    plain, bounds = get_args(hint)
    return Annotated[plain, msgspec.Meta(**bounds)]
