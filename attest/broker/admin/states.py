"""The owner's say over a state: who goes on from it, and from which checkpoint."""

import msgspec

from attest.broker.admin.base import AdminBase, changes_store, checked, reads_store
from attest.broker.runs.checkpoints import fence
from attest.broker.store.jobs import Terms, find_job
from attest.broker.store.orders import find_order, runs_of
from attest.broker.store.schema import Queries
from attest.broker.store.states import Checkpoint, State, name_successor, state_of
from attest.errors import BadInput, Refused
from attest.evidence.shapes import JOB
from attest.wire import checkpoints, statements


class Signed(msgspec.Struct):
    """What the owner reads of `checkpoints.Committed`."""

    state: str
    job: str
    number: int
    head: Checkpoint | None


class StateAdmin(AdminBase):
    """States, each named by any job or order that it has belonged to."""

    @reads_store
    def state(self, db: Queries, job: str) -> State:
        """A state's history. Its keys are encrypted for the owner."""
        return state_of(db, _known(db, job).id)

    @changes_store
    def continue_state(self, db: Queries, job: str, after: str, checkpoint: str, key: str) -> None:
        """Have a new job or order go on from `checkpoint`, the current one of `after`'s state.

        When it begins, the earlier one's run is ended if it is still live.
        """
        terms, state = _known(db, job), state_of(db, _known(db, after).id)
        own_job = find_job(db, terms.id)
        has_begun = own_job.lease if own_job else runs_of(db, terms.id, 1)
        if has_begun or state_of(db, terms.id).id != terms.id or not terms.outputs:
            raise BadInput("Only a new job or order that has outputs can name a predecessor.")
        if state.suspended:
            raise Refused(
                "state-suspended",
                "The state is suspended, because the broker was restored from a backup.",
                f"Say where it goes on from, with `enclave broker state restore {after}`.",
            )
        if not state.head or state.head.name != checkpoint:
            raise Refused("state-moved", "That is not the state's last checkpoint.", "Try again.")
        name_successor(db, state, terms.id)
        state.set_key(db, self.core.master, _checked_key(key, state.head))
        state.save(db)
        self._record(db, "continue-state", job=terms.id, state=state.id, checkpoint=checkpoint)

    @changes_store
    def restore_state(
        self, db: Queries, job: str, checkpoint: str, key: str | None, statement: str | None = None
    ) -> None:
        """Make `checkpoint` the current one, end the writing lease, and lift a suspension.

        It is in the history, or else `statement` shows that this broker once committed it. With
        no history, `checkpoint` is "".
        """
        state = state_of(db, _known(db, job).id)
        known = {each.name: each for each in state.history}
        if statement is not None:
            signed = self._signed(state, statement)
            state.number = max(state.number, signed.number)
            known = {signed.head.name: signed.head} if signed.head else {}
        if checkpoint or state.history:
            if checkpoint not in known:
                remedy = f"See `enclave broker state show {job}`."
                raise BadInput("The state has no such checkpoint.", remedy)
            state.advance(known[checkpoint])
            state.set_key(db, self.core.master, _checked_key(key, known[checkpoint]))
        fence(self.core, db, state, "The owner has restored an earlier checkpoint.")
        state.suspended, state.number = False, state.number + 1
        state.save(db)
        self._record(db, "restore-state", state=state.id, checkpoint=checkpoint)

    def _signed(self, state: State, statement: str) -> Signed:
        try:
            key = self.core.statement_key.public_key()
            signed = msgspec.convert(
                statements.verify(checkpoints.COMMITTED, statement, key), Signed
            )
        except ValueError as error:
            raise Refused("bad-checkpoint", f"This broker did not commit that: {error}.") from None
        if signed.state != state.id:
            raise Refused("bad-checkpoint", f"That checkpoint is of the state {signed.state}.")
        return signed


def _known(db: Queries, job: str) -> Terms:
    named = checked(JOB, job, "id")
    if found := find_order(db, named) or find_job(db, named):
        return found
    raise BadInput("This broker knows no such job or order.", "See `job list` and `order list`.")


def _checked_key(key: str | None, head: Checkpoint) -> str:
    """Else one who lacks the owner's key could name a successor, which would get a later key."""
    if not key or checkpoints.digest_of(key) != head.key_digest:
        cause = f"That is not the key of checkpoint {head.number}."
        raise Refused("wrong-key", cause, "Give the owner's key, or restore an earlier checkpoint.")
    return key
