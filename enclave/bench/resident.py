"""A worker that holds one `Runner`, as a service would, and times the runs that it is asked for."""

import asyncio
import io
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from attest.errors import Problem
from enclave.bench.processes import answer, requests
from enclave.events.report import Result
from enclave.run.runner import Runner


class StampedOutput(io.BytesIO):
    """Records the time of the agent's first output. The runner writes to it from a thread."""

    def __init__(self, on_first: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self.first_at = 0.0
        self._on_first = on_first

    def write(self, data: Any) -> int:
        if not self.first_at:
            self.first_at = time.perf_counter()
            self._on_first()
        return super().write(data)


def _outcome(result: Result | BaseException, output: StampedOutput) -> dict[str, str]:
    if isinstance(result, BaseException):
        failure = str(result) or type(result).__name__
    elif result.exit_code:
        failure = result.report.reason or f"exit code {result.exit_code}"
    else:
        failure = ""
    return {"failure": failure, "stdout": output.getvalue().decode(errors="replace")}


async def _once(run: Callable[..., Any]) -> dict[str, object]:
    output, began = StampedOutput(), time.perf_counter()
    result = await run(stdout=output)
    return {
        "seconds": time.perf_counter() - began,
        "first_line": output.first_at - began,
        "runs": [_outcome(result, output)],
    }


async def _burst(runner: Runner, bundle: str, size: int) -> dict[str, object]:
    """Every agent waits on its stdin until all have started, so all are truly alive at once."""
    loop = asyncio.get_running_loop()
    arrived = [asyncio.Event() for _ in range(size)]
    outputs = [StampedOutput(_setter(loop, event)) for event in arrived]
    reader, writer = os.pipe()
    memory, began = _resident_bytes(), time.perf_counter()
    with open(reader, "rb", buffering=0) as gate:  # noqa: ASYNC230 (a pipe)
        runs = []
        for output, event in zip(outputs, arrived, strict=True):
            run = runner.run(bundle, args=["wait"], stdin=gate, stdout=output)
            runs.append(asyncio.create_task(run))
            runs[-1].add_done_callback(_setter(loop, event))
        for event in arrived:
            await event.wait()
        memory = _resident_bytes() - memory
        os.close(writer)
        results = await asyncio.gather(*runs, return_exceptions=True)
    return {
        "seconds": time.perf_counter() - began,
        "memory": max(0, memory),
        "runs": list(map(_outcome, results, outputs)),
    }


def _setter(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> Callable[..., object]:
    return lambda *_: loop.call_soon_threadsafe(event.set)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def _serve(inbox: "asyncio.Queue[Any]") -> None:
    async with AsyncExitStack() as stack:
        setup = await inbox.get()
        bundle = setup["bundle"]
        runner = Runner(brokers=[setup["broker"]], backend=setup["backend"])
        await stack.enter_async_context(runner)
        pool = None
        if setup["pool"]:
            pool = await stack.enter_async_context(runner.pool(bundle, size=1))
        reply: dict[str, object] = {}
        request: dict[str, Any] = {}
        while True:
            if pool and not request.get("last"):
                await pool.ready()  # before answering, or its boot would slow the next sample
            answer(**reply)
            request = await inbox.get()
            if size := request.get("burst"):
                reply = await _burst(runner, bundle, size)
            else:
                reply = await _once(pool.run if pool else lambda **o: runner.run(bundle, **o))


async def _main() -> None:
    """Read requests in a thread, so that the end of stdin cancels a run that is under way."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Any] = asyncio.Queue()

    async def serve() -> None:
        try:
            await _serve(inbox)
        except (Problem, OSError) as problem:
            answer(error=str(problem))
        finally:
            os.close(1)  # so that the parent does not wait for an answer

    def read() -> None:
        for request in requests():
            loop.call_soon_threadsafe(inbox.put_nowait, request)

    serving = asyncio.create_task(serve())
    await asyncio.to_thread(read)
    serving.cancel()
    await asyncio.wait([serving])


if __name__ == "__main__":
    asyncio.run(_main())
