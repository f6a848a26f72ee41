"""Learning runs in this process, and a plain TCP server for their agents to reach."""

import asyncio
import io
import textwrap
import tomllib
from contextlib import asynccontextmanager
from types import SimpleNamespace

from attest.base.net.connect_to import ConnectTo
from enclave.learn.access import Options
from enclave.learn.session import Session
from enclave.learn.trial import Streams

HEAD = '[agent]\nname = "learner"\nentry = "agent.py"\n'
KEY = "Zq8vN3xTk2Lw9RbYp5Hs"


def write_project(folder, code, files=None):
    for name, text in {"agent.py": code, **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def session_of(folder, environment=None, *, connect_to=(), **options):
    options = Options(connect_to=[*map(ConnectTo.parse, connect_to)], **options)
    return Session(folder / "enclave.toml", lambda: HEAD, options, environment or {})


async def _on_loopback(name):
    """No test asks a real resolver, and every name is at an address that is not public."""
    return ["127.0.0.1"]


async def learn(folder, environment=None, **options):
    session, output = session_of(folder, environment, **options), io.BytesIO()
    streams = Streams(b"", output, output)
    learned = await session.learn(streams, print, lambda _: asyncio.Event(), _on_loopback)
    proposal = learned.proposal
    return SimpleNamespace(
        **learned._asdict(),
        session=session,
        output=output.getvalue().decode(),
        manifest=tomllib.loads(learned.text),
        said="\n".join([*proposal.gaps, *proposal.refused, *proposal.notes, *proposal.unused]),
    )


@asynccontextmanager
async def greeter():
    """Yields its `port`, and counts `calls`."""
    state = SimpleNamespace(calls=0)

    def greet(_, writer):
        state.calls += 1
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        state.port = server.sockets[0].getsockname()[1]
        yield state
