"""The addresses and limits of an agent that serves callers, or calls other agents.

No socket of the host's network enters the jail. The guest keeps a few spare connections to the
runner, which joins a caller to one of them, sends `CALLER`, and from then on carries ciphertext.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from enclave.contract.messages import Message

Address = tuple[str, int]

# The gateway's stand-ins never reach so high.
NOTICES_ADDRESS = ("127.77.252.0", 7001)  # UDP: "REASON PORT NAME", for each refusal
HOLDER_ADDRESS = ("127.77.252.0", 7002)  # in a VM, whose runner holds the TLS key
PEERS_INSIDE = "127.77.253."  # the supervisor answers here, so no plain text leaves the enclave
_PEERS_OUTSIDE = "127.77.254."  # the gateway's stand-ins for the same hosts

CALLER, NO_MORE = b"+", b"-"  # the runner's first byte on a spare connection

CONNECTIONS = 256  # callers at once, unless [limits] sets `connections`
HANDSHAKE_SECONDS = 10
HANDSHAKE_BYTES = 32 * 1024
SERVER_WAIT_SECONDS = 60  # for the agent's server to listen
PEER_WAIT_SECONDS = 300  # for another agent's handshake, which waits while that one starts
IDLE_SECONDS = 3600  # with no byte in either direction
LAST_CALLERS_SECONDS = 1  # after SIGTERM, for the runner to say that it has no more
DRAIN_SECONDS = 10  # to deliver what an agent wrote before it ended

Reason = Literal[
    "no-certificate", "bad-certificate", "not-allowed", "revoked", "not-tls", "slow", "crowded",
    "surplus", "no-server", "idle", "uncertified", "wrong-agent", "revoked-agent", "bypassed",
]  # fmt: skip


class Route(NamedTuple):
    """How the agent's connections to one address reach another agent."""

    host: str
    agent: str
    gateway: Address


def spare_address(index: int) -> Address:
    """Where the guest offers spare connections for the manifest's [[listen]] with that index."""
    return f"127.77.252.{index + 1}", 7001


def most_handshakes(connections: int) -> int:
    """Callers who have yet to prove who they are. They are counted apart from those who have."""
    return max(connections, CONNECTIONS)


def routes(rules: Iterable[tuple[str, int, str | None]]) -> dict[Address, Route]:
    """By the address that the agent connects to. Each rule is its `host`, `port` and `agent`."""
    chosen = sorted((host, port, agent) for host, port, agent in rules if agent)
    numbers = {host: n for n, host in enumerate(sorted({host for host, _, _ in chosen}), 1)}
    found: dict[Address, Route] = {}
    for host, port, agent in chosen:
        inside = f"{PEERS_INSIDE}{numbers[host]}"
        found[inside, port] = Route(host, agent, (f"{_PEERS_OUTSIDE}{numbers[host]}", port))
        if port == 443:  # so that http://HOST works as https://HOST does
            found.setdefault((inside, 80), found[inside, port])
    return found


# What the guest says at `HOLDER_ADDRESS`, with a connection for each message.


class KeyProof(Message[dict[str, Any]]):
    """Asks for the TLS key's part of a request for a certificate."""

    kind: Literal["key-proof"] = "key-proof"
    lease: Annotated[str, {"max_length": 64}]


class Certify(Message[object]):
    """The broker's answer to the latest such request."""

    kind: Literal["certify"] = "certify"
    statement: str


class Begin(Message[dict[Literal["local"], str]]):
    """The agent is about to start. The reply has the certificate that its https:// must trust."""

    kind: Literal["begin"] = "begin"


class Drain(Message[object]):
    """The agent is to stop. The reply comes once the requests under way have finished."""

    kind: Literal["drain"] = "drain"


class Finish(Message[object]):
    """The agent has ended. The reply comes once its last bytes are passed on."""

    kind: Literal["finish"] = "finish"


class _Found(TypedDict):
    known: bool
    identity: tuple[str, str] | None


class WhoCalled(Message[_Found]):
    """Asks whose connection comes from this address."""

    kind: Literal["who-called"] = "who-called"
    host: Annotated[str, {"max_length": 64}]
    port: int
