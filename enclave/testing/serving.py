"""A service that runs for the length of a `with` block."""

import asyncio
import ssl
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from attest.base.net.hosts import authority
from attest.broker.folder import run_apart
from attest.errors import BadInput, Refused, Unavailable
from attest.services import Service
from enclave.config import BundleConfig
from enclave.dev.callers import caller_files
from enclave.events.report import Step
from enclave.run.request import RunOptions
from enclave.services.ingress.ports import Published, open_ports
from enclave.testing.owner import SimulatedResult


class Served:
    """A running service. Where a manifest has several ports, the singular means its first."""

    result: SimulatedResult  # once the block has ended

    def __init__(self, config: BundleConfig, broker: Path, published: list[Published]) -> None:
        self._config, self._files = config, run_apart(caller_files(broker, config))
        first = config.listen[0]
        self.addresses = {each.port: authority(*each.address) for each in published}
        self.address = self.addresses[first.port]
        self.url = f"https://{self.address}"
        self.identity = broker / "identity.json"
        self.ca, self.clients = self._files
        self.client = self._files.client_for(first)
        self.curl = self._files.curl(first, published[0].address)

    def ssl_context(self, client: str | None = None) -> ssl.SSLContext:
        """For any HTTP library. It checks that this agent answers, and calls as that client."""
        if client is not None and client not in self.clients:
            remedy = f"Its clients are: {', '.join(self.clients) or 'none'}."
            raise BadInput(f"The manifest allows no client {client!r}.", remedy)
        return Service(
            self.url,
            broker=self._config.broker,
            agent=self._config.agent.name,
            simulated=True,
            client=self.client if client is None else self.clients[client],
            ca=self.ca,
        ).ssl_context()


@contextmanager
def serving(
    config: BundleConfig, broker: Path, run: Callable[[RunOptions], SimulatedResult]
) -> Iterator[Served]:
    """Publish each port on loopback, and call `run` in a thread. Yield once it has attested."""
    if not config.listen:
        raise BadInput("The manifest has no [[listen]].", "Add one, or use `run`.")
    stop = asyncio.Event()
    loop: Future[asyncio.AbstractEventLoop] = Future()
    attested: Future[Any] = Future()

    def on_step(step: Step) -> None:
        if not loop.done():
            loop.set_result(asyncio.get_running_loop())
        if step.name == "verified" and not attested.done():
            attested.set_result(None)

    def ask_to_stop(_: object) -> None:
        with suppress(RuntimeError):  # the run has ended by itself, and its loop with it
            loop.result().call_soon_threadsafe(stop.set)

    with ExitStack() as ports, ThreadPoolExecutor(1) as thread:
        published = open_ports([f"127.0.0.1:0:{each.port}" for each in config.listen], ports)
        served = Served(config, broker, published)
        running = thread.submit(run, {"publish": published, "on_step": on_step, "stop": stop})
        running.add_done_callback(lambda _: ports.close())  # or a caller would wait for ever
        try:
            wait([attested, running], return_when=FIRST_COMPLETED)
            if not attested.done():
                raise _never_served(running.result())
            if served.curl:
                print(f"Call {config.agent.name} with: {served.curl}")
            yield served
        finally:
            loop.add_done_callback(ask_to_stop)
            if attested.done():
                served.result = running.result()
                print(served.result.stderr.decode(errors="replace"), end="", file=sys.stderr)


def _never_served(result: SimulatedResult) -> Refused | Unavailable:
    report = result.report
    if report.outcome == "refused":
        return Refused(report.code, report.reason, report.remedy)
    return Unavailable(f"The service did not start. {report.reason}", report.remedy)
