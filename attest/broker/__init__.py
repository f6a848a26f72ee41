"""The owner's key service. docs/reference/broker.md describes it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attest.broker.folder import Simulation, init_broker
    from attest.broker.http.server import Server, serve
    from attest.broker.secrets import SecretSource
    from attest.broker.service import Broker, open_broker
    from attest.broker.store.secrets import SecretValue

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
_MODULES = ("folder", "secrets", "service", "http.server")  # the quickest to import comes first


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
