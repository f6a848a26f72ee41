"""What the broker's and the relay's HTTP handlers share: the log, and JSON responses."""

import logging
import traceback

import msgspec
from aiohttp import web

FAILURE_DELAY = 1.0  # seconds that a refusal waits while refusals come too fast

log = logging.getLogger("attest.broker")


def json_response(value: object, status: int = 200) -> web.Response:
    """A response that no cache may keep."""
    return web.Response(
        body=msgspec.json.encode(value),
        status=status,
        content_type="application/json",
        headers={"Cache-Control": "no-store", "Server": "enclave-runner"},
    )


def log_crash(where: str, error: BaseException) -> None:
    """Log an error's frames but not its message, which could quote a secret."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Unexpected %s in %s:\n%s", type(error).__name__, where, frames)
