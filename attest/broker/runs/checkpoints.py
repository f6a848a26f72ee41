"""Who may write to a state, and the swap of one checkpoint for the next."""

from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta

from attest.broker.core import Core
from attest.broker.leases.holders import (
    Caller,
    Holders,
    once_rated,
    record,
    reload,
    require_standing,
)
from attest.broker.store.jobs import Terms
from attest.broker.store.leases import Lease, lease_by_id
from attest.broker.store.orders import StandingOrder
from attest.broker.store.schema import Queries
from attest.broker.store.states import Checkpoint, Failing, State, state_of
from attest.errors import Refused
from attest.wire import checkpoints, statements

MAX_COMMIT_BYTES = 16 * 1024

Key = Annotated[str, Meta(pattern=r"^AGE-SECRET-KEY-1[0-9A-Z]{58}\Z")]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Commit(msgspec.Struct):
    """What a guest sends once the host has stored a checkpoint."""

    previous: Annotated[str, Meta(max_length=128)]  # the name of the one that it follows, or ""
    number: int
    digest: Digest
    final: bool
    sealed_key: Annotated[bytes, Meta(max_length=8192)]
    key_digest: Digest
    key: Key | None = None


class Health(msgspec.Struct):
    """The code with which a checkpoint has just failed, or None if one has worked again."""

    code: Annotated[str, Meta(pattern=r"^[a-z-]{1,40}\Z")] | None


def take_over(core: Core, db: Queries, lease: Lease, terms: Terms) -> checkpoints.Start | None:
    """Make a new lease the one writer of its state. Call it in the admitting transaction.

    Most jobs have no state until their first checkpoint, and get None.
    """
    if not terms.outputs:
        return None
    job, standing = terms.id, isinstance(terms, StandingOrder)
    state = state_of(db, job)
    if state.id == job and not standing:
        return None
    restore = f"`enclave broker state restore {job}`"
    if state.suspended:
        raise Refused(
            "state-suspended",
            "The state is suspended, because the broker was restored from a backup.",
            f"The owner says where it goes on from, with {restore}.",
        )
    if job not in (state.holder, state.successor):
        cause = "The owner has given this state to another job or order."
        raise Refused("state-moved", cause, f"See `enclave broker state show {job}`.")
    if state.head and not state.has_key:
        cause = "The broker lacks the last checkpoint's key, as when an earlier job has gone on."
        raise Refused("state-locked", cause, f"The owner runs {restore}.")
    if state.lease != lease.id:  # or else it is asking again, after a lost answer
        fence(core, db, state, "A later run has taken over its state.")
        if job == state.successor:
            state.holder, state.successor = job, None
        # The host may now delete whatever an earlier run stored and did not commit.
        state.lease, state.number, state.failing = lease.id, state.number + 1, None
        state.save(db)
        about = {"lease": lease.id, "job": job, "state": state.id, "checkpoint": _head_name(state)}
        core.record(db, f"agent:{lease.facts.agent}", "take-state", about)
    return checkpoints.Start(
        head=_head_name(state),
        key=state.key(db, core.master) if state.head else "",
        number=state.number + 1,
        standing=standing,
        statement=_statement(core, state),
    )


def fence(core: Core, db: Queries, state: State, cause: str) -> None:
    """End the writing lease, which can then neither checkpoint, spend nor renew."""
    now, writer, state.lease = core.lease_time(db), state.lease, None
    with suppress(Refused):  # it has ended already
        lease = lease_by_id(db, writer or "")
        lease.require_live(now)
        lease.end(db, now, "lease-replaced", cause)


class Checkpointing(Holders):
    """Serves the requests about checkpoints."""

    async def commit(self, caller: Caller, asked: Commit) -> str:
        core = self._core
        async with self._holding(caller, "checkpoint") as seen:
            swap = partial(_commit, core, caller, asked, seen)
            return await once_rated(core, seen, core.store.write, swap)

    async def report(self, caller: Caller, asked: Health) -> None:
        """Only the host sees a guest's warnings, and the owner cannot tell failing from idle."""
        core = self._core

        def note(db: Queries) -> None:
            state = _written_by(core, db, lease := reload(db, seen))
            if bool(asked.code) != bool(state.failing):
                state.failing = Failing(round(core.clock(), 3), asked.code) if asked.code else None
                state.save(db)
                about = {"state": state.id, "failing": asked.code}
                record(core, db, caller, lease, "checkpoint-health", about)

        async with self._holding(caller, "checkpoint-health") as seen:
            await once_rated(core, seen, core.store.write, note)


def _written_by(core: Core, db: Queries, lease: Lease) -> State:
    """The lease is judged again, so a run that was revoked or replaced changes nothing."""
    require_standing(core, db, lease)
    if lease.job is None:
        raise Refused("job-required", "Only a job or a standing order has a state.")
    # A job with no predecessor becomes the writer by its first checkpoint.
    state = state_of(db, lease.job)
    if state.lease != lease.id and (state.number or state.suspended):
        raise Refused("not-state-writer", "Another lease has taken over the state.")
    return state


def _commit(core: Core, caller: Caller, asked: Commit, seen: Lease, db: Queries) -> str:
    """Swap the current checkpoint for the next, and return the statement that says so."""
    # 1. The lease is the one writer.
    state = _written_by(core, db, lease := reload(db, seen))
    # 2. A request whose answer was lost gets the answer again, and changes nothing.
    if _head_name(state) == checkpoints.name_of(asked.number, asked.digest):
        return _statement(core, state)
    # 3. It follows the current checkpoint, so a request that was held up cannot undo a later one.
    if (asked.previous, asked.number) != (_head_name(state), state.number + 1):
        raise Refused("checkpoint-conflict", "The checkpoint does not follow the current one.")
    now = round(core.clock(), 3)
    state.lease, state.failing = lease.id, None
    keys = asked.sealed_key, asked.key_digest
    state.advance(Checkpoint(asked.number, asked.digest, now, lease.id, asked.final, *keys))
    state.set_key(db, core.master, asked.key)
    state.save(db)
    about = {"state": state.id, "checkpoint": _head_name(state), "final": asked.final}
    record(core, db, caller, lease, "checkpoint", about)
    return _statement(core, state)


def _head_name(state: State) -> str:
    return state.head.name if state.head else ""


def _statement(core: Core, state: State) -> str:
    claims = checkpoints.Committed(
        state=state.id,
        job=state.holder,
        number=state.number,
        kept=[each.name for each in state.history],
        head=msgspec.to_builtins(state.head),
    )
    return statements.sign(checkpoints.COMMITTED, claims, core.statement_key)
