"""What admin operations share, and the table of those that may be called from afar."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from attest.base.documents import Place, Shape
from attest.broker.core import Core
from attest.broker.store.schema import Queries
from attest.errors import BadInput

MAX_REASON_CHARACTERS = 500

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Operation(NamedTuple):
    method: Callable[..., Any]
    changes: bool


OPERATIONS: dict[str, Operation] = {}


def reads(method: _Method) -> _Method:
    """Expose a method to every admin credential. None of them returns a secret's value."""
    OPERATIONS[method.__name__] = Operation(method, changes=False)
    return method


def changes(method: _Method) -> _Method:
    """Expose a method to admin credentials that are not read-only."""
    OPERATIONS[method.__name__] = Operation(method, changes=True)
    return method


@functools.cache
def shapes(name: str) -> tuple[type[msgspec.Struct], Any]:
    """The types of an operation's arguments and of its result, from its signature."""
    method = OPERATIONS[name].method
    hints = typing.get_type_hints(method)
    _self, *parameters = inspect.signature(method).parameters.values()
    fields = [
        (
            each.name,
            hints[each.name],
            msgspec.NODEFAULT if each.default is each.empty else each.default,
        )
        for each in parameters
    ]
    arguments = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
    return arguments, hints["return"]


class AdminBase:
    def __init__(self, core: Core, actor: str) -> None:
        self.core = core
        self._actor = actor

    def _record(self, db: Queries, action: str, **details: object) -> None:
        self.core.record(db, self._actor, action, details)


def checked(shape: Shape, value: object, what: str) -> Any:
    """An argument in its canonical form, by the rules that a policy file has for the same thing."""
    place = Place("argument") / what
    canonical = shape.read(value, place)
    place.raise_faults()
    return canonical


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON_CHARACTERS or not reason.isprintable():
        raise BadInput(
            "That cannot be a reason.",
            f"Write one line of up to {MAX_REASON_CHARACTERS} characters.",
        )
    return reason
