"""All that a host and its VM can say to each other. No message may have a field but these."""

from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from attest.errors import Problem, Refused
from enclave.carrier.frames import Stream
from enclave.events.report import Event, Report, State, Step

LENGTH_BYTES = 4
MAX_ORDER_BYTES = 2**20  # and of any other message from the host
MAX_REPORT_BYTES = 24 * 2**20  # from the VM; the last one holds the receipt
MAX_PATIENCE_SECONDS = 60.0
KEPT_BY_HOST = "/kept-by-the-host"  # in a report, stands for the file of a kept statement

_Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
_Port = Annotated[int, Meta(ge=1, le=65535)]
_Evidence = Annotated[bytes, Meta(max_length=16 * 1024)]


class _Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Order(_Message, frozen=True):
    """The host's one order. It has no waiver, backend, limit, path, address or variable.

    The bundle's measured configuration says whether `args` and stdin are admitted at all.
    """

    args: list[bytes]
    job: _Id | None
    may_close_late: bool  # the job is an owner's, whose broker would take a kept statement
    receipt: bool
    patience: Annotated[float, Meta(ge=0, le=MAX_PATIENCE_SECONDS)]  # for an unreachable broker
    vek: _Evidence  # the chip's certificate, which the broker checks
    standby: bool = False  # these two go with a standing order, and the broker judges them
    replaces: Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(max_length=16)] = []


class Stop(_Message, frozen=True):
    """Send the agent SIGTERM, and SIGKILL after the grace period."""


class Kill(_Message, frozen=True):
    """Kill the agent now."""


Command = Order | Stop | Kill


class Ready(_Message, frozen=True):
    """The jail is up. `report` names the chip, if the host has to fetch its certificate."""

    report: _Evidence


class Progressed(_Message, frozen=True):
    """How far the run has come."""

    state: State
    step: Step | None = None


class Leased(_Message, frozen=True):
    """The run has its lease, which the host's next run may have to replace."""

    lease: _Id


class Noticed(_Message, frozen=True):
    """An event, for the host's audit stream."""

    event: Event


class Unclosed(_Message, frozen=True):
    """A closing statement that no broker has taken, for the host to keep."""

    lease: _Id
    statement: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]+\Z", max_length=2**16)]


class Failed(_Message, frozen=True):
    """There will be no report. `code` is empty unless this is a refusal."""

    code: str
    cause: str
    remedy: str

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """The message that tells of a problem."""
        code = problem.code if isinstance(problem, Refused) else ""
        return cls(code, problem.cause, problem.remedy)


class Finished(_Message, frozen=True):
    """The run is over, and all of its output has been sent."""

    report: Report
    receipt: bytes | None


News = Ready | Progressed | Leased | Noticed | Unclosed | Failed | Finished


class Dial(_Message, frozen=True):
    """A connection that the gateway in the VM has allowed. The host's gateway judges it again."""

    host: Annotated[str, Meta(pattern=r"\A[a-z0-9_.:-]+\Z", max_length=253)]
    port: _Port


class Broker(_Message, frozen=True):
    """A connection to the broker, whose address only the host knows."""


class Service(_Message, frozen=True):
    """A connection to one of the run's services that lie on the host, by its place in the jail."""

    address: str
    port: _Port


class TpmQuote(_Message, frozen=True):
    """Asks for a quote from the host's enrolled TPM. `Quoted` or `Failed` follows on its stream."""

    qualifying_data: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Quoted(_Message, frozen=True):
    """The TPM's evidence, as JSON that only the broker reads."""

    evidence: bytes


class Standard(_Message, frozen=True):
    """The agent's stdin, stdout or stderr."""

    descriptor: Annotated[int, Meta(ge=0, le=2)]


class Folder(_Message, frozen=True):
    """A folder that is not sealed: its contents from the host, and then its changes from the VM."""

    path: str


class Spare(_Message, frozen=True):
    """A connection to which the host may join a caller of a port on which the agent listens."""

    port: _Port


OpenedByVm = Dial | Broker | Service | TpmQuote | Standard | Folder | Spare

encode = msgspec.msgpack.encode


def sized(data: bytes) -> bytes:
    """Bytes after their length."""
    return len(data).to_bytes(LENGTH_BYTES) + data


def decode(data: bytes, kind: Any) -> Any:
    """A message of that type. The ValueError for anything else quotes nothing of it."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, RecursionError, OverflowError):
        raise ValueError("it sent a message that is malformed, or of no known kind") from None


async def send(stream: Stream, message: _Message) -> None:
    """Write one message."""
    await stream.write(sized(encode(message)))


async def receive(stream: Stream, kind: Any, limit: int) -> Any:
    """The next message. Raises ConnectionError if the stream was cut, and else ValueError."""
    if (size := int.from_bytes(await stream.read(LENGTH_BYTES))) > limit:
        raise ValueError(f"it sent a message of more than {limit:,} bytes")
    return decode(await stream.read(size), kind)
