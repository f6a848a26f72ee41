"""What is kept of one relayed call: in the audit log, for the run's receipt, and in tallies.

No body, header or query is recorded: any of them may hold the owner's data.
"""

import os
from collections.abc import Mapping

from attest.broker.core import Core
from attest.broker.leases import approvals
from attest.broker.store import relay as tables
from attest.broker.store.leases import Lease
from attest.broker.store.relay import Bought
from attest.broker.store.schema import Queries, json_text
from attest.broker.store.spending import Account, Tally, TallyKind, add_tally
from attest.relay.ledger import Call
from attest.relay.meaning.replies import Tokens
from attest.relay.refusals import explanation

_MAX_PATH_RECORDED = 256


class CallRecords:
    """Each method writes within the transaction that it is given."""

    def __init__(self, core: Core, call: Call, lease: Lease, account: Account) -> None:
        self._core, self._call, self._lease, self._account = core, call, lease, account
        self.id = os.urandom(8).hex()
        self.approval: str | None = None  # on which the call waited

    def start(self, db: Queries) -> None:
        """Should the broker crash now, the receipt shows the call's reserve as unreported."""
        self._note(db, None, self._bought(Tokens(unreported=self._call.purchase.reserve)))

    def refusal(self, db: Queries) -> None:
        self._note(db, self._outcome(), Bought())

    def end(self, db: Queries, tokens: Tokens) -> None:
        call, purchase = self._call, self._call.purchase
        counts = {"tokens": tokens._asdict()} if purchase.meter else {}
        self._audit(db, "relay-end", {"version": call.version, **self._traffic(), **counts})
        bought = Bought() if call.version is None else self._bought(tokens)
        done = self._outcome(**({"tokens": sum(tokens)} if purchase.meter else {}))
        tables.settle_call(db, self._lease.id, self.id, done, bought)
        if bought.subject:
            listed = purchase.terms.models if purchase.model else purchase.terms.tools
            kind: TallyKind = "model" if purchase.model else "tool"
            tally = Tally(1, *tokens)
            add_tally(db, self._account, kind, bought.subject, tally, trusted=listed is not None)

    def approval_request(self, text: str, *, is_retry: bool) -> approvals.Request:
        call, lease = self._call, self._lease
        assert call.request  # noqa: S101 (for the type checker)
        return approvals.Request(
            *(self._account, lease.id, lease.job, call.host, call.request.method),
            *(call.request.path[:_MAX_PATH_RECORDED], call.purchase.tool, text, is_retry),
        )

    def _bought(self, tokens: Tokens) -> Bought:
        purchase = self._call.purchase
        if (subject := purchase.model or purchase.tool) is None:
            return Bought()
        return Bought(self._account.name, "model" if purchase.model else "tool", subject, *tokens)

    def _note(self, db: Queries, done: str | None, bought: Bought) -> None:
        self._audit(db, "relay", {})
        asked = json_text({"secret": self._account.name, "host": self._call.host, **self._asked()})
        tables.note_call(db, self._lease.id, self.id, self._core.clock(), asked, done, bought)

    def _audit(self, db: Queries, action: str, details: Mapping[str, object]) -> None:
        call, lease = self._call, self._lease
        about = {
            "peer": call.peer,
            "lease": lease.id,
            "job": lease.job,
            "measurement": lease.facts.measurement,
            "policy": self._core.settings(db).policy_version,
            "call": self.id,
            "secret": self._account.name,
            "upstream": call.host,
            **self._asked(),
            **details,
            **({"remedy": call.refusal.remedy} if call.refusal and call.refusal.remedy else {}),
        }
        self._core.record(db, f"agent:{lease.facts.agent}", action, about, call.refusal)

    def _asked(self) -> dict[str, object]:
        if (request := self._call.request) is None:
            return {"method": None, "path": None}
        purchase = self._call.purchase
        named = {"model": purchase.model, "tool": purchase.tool, "approval": self.approval}
        return {
            "method": request.method,
            "path": request.path[:_MAX_PATH_RECORDED],
            **{key: value for key, value in named.items() if value},
        }

    def _traffic(self) -> dict[str, object]:
        call = self._call
        return {"status": call.status, "sent": call.sent, "received": call.received}

    def _outcome(self, **more: object) -> str:
        refusal = self._call.refusal
        why = {"why": explanation(refusal)} if refusal else {}  # for the run's denials alone
        return json_text({**self._traffic(), "refusal": refusal and refusal.code, **why, **more})
