"""What the guest says to the runner about checkpoints, at `layout.TRANSFER_ADDRESS`."""

from typing import Annotated, Literal

from enclave.contract.messages import Message

NAME = r"[0-9]{1,18}-[0-9a-f]{64}"  # of a root or a pack: see `attest.wire.checkpoints.name_of`


class FetchPart(Message[dict[Literal["missing"], bool]]):
    """Asks for a file of a checkpoint, which follows the reply unless it is `missing`."""

    kind: Literal["fetch-part"] = "fetch-part"
    part: Literal["root", "pack"]
    name: Annotated[str, {"pattern": rf"^{NAME}\Z"}]


class StorePart(Message[object]):
    """Sends one, in frames as `Transfer` does. The second reply comes once it is durable.

    For a root, that reply is `missing` if one of its packs is.
    """

    kind: Literal["store-part"] = "store-part"
    part: Literal["root", "pack"]
    name: Annotated[str, {"pattern": rf"^{NAME}\Z"}]


class Commitment(Message[object]):
    """The broker's statement of the state's history. The runner may delete what is not in it."""

    kind: Literal["commitment"] = "commitment"
    statement: str
