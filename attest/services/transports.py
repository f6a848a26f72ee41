"""Transports for httpx, which send requests only on connections that are checked and still fresh.

A hostile host could keep one connection to a revoked service open for ever. So once the statement
of any pooled connection runs out, new requests go to a new pool, and the old one is closed when
its responses have ended.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self

from attest.services.tls import CheckingContext


class _Pool:
    """One of httpx's own transports, and what is under way on it."""

    def __init__(self, context: CheckingContext, transport: Any) -> None:
        self.context, self.transport = context, transport
        self.waiting = 0  # requests that have no response yet
        self.responses: list[Any] = []


class _Pools:
    """What both transports share. The newest pool takes the requests."""

    _KIND: str

    def __init__(
        self, httpx: ModuleType, new_context: Callable[[], CheckingContext], options: dict[str, Any]
    ) -> None:
        self._httpx, self._new_context, self._options = httpx, new_context, options
        self._lock = threading.Lock()
        self._pools = [self._new_pool()]

    def _new_pool(self) -> _Pool:
        context = self._new_context()
        return _Pool(context, getattr(self._httpx, self._KIND)(verify=context, **self._options))

    @contextmanager
    def _pool_for(self, request: Any) -> Iterator[_Pool]:
        if request.url.scheme not in ("https", "wss"):
            raise self._httpx.UnsupportedProtocol("A service is checked only over https://.")
        with self._lock:
            if time.time() >= self._pools[-1].context.earliest_deadline:
                self._pools.append(self._new_pool())
            pool = self._pools[-1]
            pool.waiting += 1
        try:
            yield pool
        finally:
            with self._lock:
                pool.waiting -= 1

    def _note(self, pool: _Pool, response: Any) -> Any:
        with self._lock:
            pool.responses.append(response)
        return response

    def _take_finished(self) -> list[_Pool]:
        with self._lock:
            for pool in self._pools:
                pool.responses = [each for each in pool.responses if not each.is_closed]
            finished = [pool for pool in self._pools[:-1] if not (pool.waiting or pool.responses)]
            self._pools = [pool for pool in self._pools if pool not in finished]
        return finished


class Transport(_Pools):
    """For `httpx.Client`."""

    _KIND = "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        with self._pool_for(request) as pool:
            for old in self._take_finished():
                old.transport.close()
            return self._note(pool, pool.transport.handle_request(request))

    def close(self) -> None:
        for pool in self._pools:
            pool.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTransport(_Pools):
    """For `httpx.AsyncClient`."""

    _KIND = "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        with self._pool_for(request) as pool:
            for old in self._take_finished():
                await old.transport.aclose()
            return self._note(pool, await pool.transport.handle_async_request(request))

    async def aclose(self) -> None:
        for pool in self._pools:
            await pool.transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
