"""What admin operations share, and the table of those that may be called remotely."""

import functools
import inspect
import typing
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec

from attest.base.documents import Place, Shape
from attest.broker.core import Core
from attest.broker.store.schema import Queries, T
from attest.errors import BadInput

MAX_REASON_CHARACTERS = 500

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Self = TypeVar("_Self", bound="AdminBase")
_P = ParamSpec("_P")
_InTransaction = Callable[Concatenate[_Self, Queries, _P], T]
_Awaited = Callable[Concatenate[_Self, _P], Coroutine[Any, Any, T]]


class _Operation(NamedTuple):
    method: Callable[..., Any]
    changes: bool


OPERATIONS: dict[str, _Operation] = {}


def reads(method: _Method) -> _Method:
    """Expose a method to every admin credential. None of them returns a secret's value."""
    OPERATIONS[method.__name__] = _Operation(method, changes=False)
    return method


def changes(method: _Method) -> _Method:
    """Expose a method to admin credentials that are not read-only."""
    OPERATIONS[method.__name__] = _Operation(method, changes=True)
    return method


def reads_store(method: _InTransaction[_Self, _P, T]) -> _Awaited[_Self, _P, T]:
    """As `reads`, for a method that is one transaction. Callers await it, and pass no `db`."""
    return reads(_awaited(method, write=False))


def changes_store(method: _InTransaction[_Self, _P, T]) -> _Awaited[_Self, _P, T]:
    """As `changes`, for a method that is one transaction."""
    return changes(_awaited(method, write=True))


def _awaited(method: _InTransaction[_Self, _P, T], *, write: bool) -> _Awaited[_Self, _P, T]:
    @functools.wraps(method)
    async def call(self: _Self, /, *positional: _P.args, **named: _P.kwargs) -> T:
        transact = self.core.store.write if write else self.core.store.read
        return await transact(lambda db: method(self, db, *positional, **named))

    own, _db, *rest = inspect.signature(method).parameters.values()
    vars(call)["__signature__"] = inspect.Signature([own, *rest])
    return call


@functools.cache
def shapes(name: str) -> tuple[type[msgspec.Struct], Any]:
    """The types of an operation's arguments and of its result, from its signature."""
    method = OPERATIONS[name].method
    hints = typing.get_type_hints(method)
    _self, *parameters = inspect.signature(method).parameters.values()
    fields = [
        (p.name, hints[p.name], msgspec.NODEFAULT if p.default is p.empty else p.default)
        for p in parameters
    ]
    arguments = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
    return arguments, hints["return"]


class AdminBase:
    """An open broker, and the actor under whose name changes are audited."""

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
    """A remark for the audit log, if it is one short printable line."""
    if len(reason) > MAX_REASON_CHARACTERS or not reason.isprintable():
        raise BadInput(
            "That cannot be a reason.",
            f"Write one line of up to {MAX_REASON_CHARACTERS} characters.",
        )
    return reason
