"""Tells a run's host which of the run's calls the relay refused, for the run's report.

The agent chooses its calls, so whatever the host learns of them is a channel out of the enclave.
Only a simulated broker, whose host can read everything anyway, gives any of the agent's words.
"""

from typing import Any

import msgspec

from attest.broker.core import Core
from attest.broker.leases.holders import grants_for
from attest.broker.store.leases import lease_by_id
from attest.broker.store.runs import refused_calls
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy.model import AUDIT_HOOK
from attest.wire import statements

MAX_DENIALS = 256
_NO_DENIALS = ("hung-up", "lease-finished")  # the agent itself left these calls unfinished


async def relay_denials(core: Core, lease_statement: str) -> list[dict[str, str]]:
    """The signed lease is the credential, because its id alone is no secret."""
    try:
        key = core.statement_key.public_key()
        lease = str(statements.verify(statements.LEASE, lease_statement, key)["id"])
    except ValueError:
        raise Refused("bad-lease", "This broker signed no such lease.") from None
    rows = await core.store.read(lambda db: refused_calls(db, lease, MAX_DENIALS))
    calls = [msgspec.json.decode(asked) | msgspec.json.decode(done) for asked, done in rows]
    if not (calls := [call for call in calls if call["refusal"] not in _NO_DENIALS]):
        return []
    if core.identity.simulated:
        return [dict(each) for each in dict.fromkeys(map(_in_full, calls))]
    hosts = await core.store.read(lambda db: _hosts_shown(core, db, lease))
    found = {(call["refusal"], call["host"] if call["host"] in hosts else "") for call in calls}
    # Sorted, or the agent could spell a message with their order.
    return [{"code": code, **({"host": host} if host else {})} for code, host in sorted(found)]


def _in_full(call: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    where = {key: call[key] for key in ("secret", "host", "path") if call[key]}
    return tuple({"code": call["refusal"], **where, **call.get("why", {})}.items())


def _hosts_shown(core: Core, db: Queries, lease: str) -> set[str]:
    """Those that the policy relays to, if every grant that holds for the lease has the waiver."""
    try:
        grants = grants_for(core, db, lease_by_id(db, lease).facts)
    except Refused:
        return set()
    if not all(AUDIT_HOOK in grant.waive for grant in grants):
        return set()
    return {host for grant in grants for rule in grant.relay.values() for host in rule.hosts}
