"""The owner's key service. docs/reference/broker.md describes it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attest.broker.folder import Simulation, init_broker
    from attest.broker.http.server import Server, serve
    from attest.broker.secrets.sources import SecretSource, SecretValue
    from attest.broker.service import Broker, open_broker

__all__ = [
    "Broker",
    "SecretSource",
    "SecretValue",
    "Server",
    "Simulation",
    "init_broker",
    "open_broker",
    "serve",
]

# Imported on first use: a host that only enrols needs no server, nor an admin command aiohttp.
_HOMES = {
    "Broker": "service",
    "SecretSource": "secrets.sources",
    "SecretValue": "secrets.sources",
    "Server": "http.server",
    "Simulation": "folder",
    "init_broker": "folder",
    "open_broker": "service",
    "serve": "http.server",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
