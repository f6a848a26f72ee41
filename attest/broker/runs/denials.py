"""Tells a run's host which of the run's calls the relay refused, for the run's report."""

import msgspec

from attest.broker.core import Core
from attest.broker.store.runs import refused_calls
from attest.errors import Refused
from attest.wire import statements

MAX_DENIALS = 256
_NO_DENIALS = ("hung-up", "lease-finished")  # the agent itself left these calls unfinished


async def relay_denials(core: Core, lease_statement: str) -> list[dict[str, str]]:
    """The signed lease is the credential, because its id alone is no secret.

    A path or a cause can hold whatever the agent knows. So only a simulated broker, whose host can
    read everything anyway, gives more than the code.
    """
    try:
        key = core.statement_key.public_key()
        lease = str(statements.verify(statements.LEASE, lease_statement, key)["id"])
    except ValueError:
        raise Refused("bad-lease", "This broker signed no such lease.") from None
    denials = []
    for asked, done in await core.store.read(lambda db: refused_calls(db, lease, MAX_DENIALS)):
        call = msgspec.json.decode(asked) | msgspec.json.decode(done)
        where = {key: call[key] for key in ("secret", "host", "path") if call[key]}
        details = where | call.get("why", {}) if core.identity.simulated else {}
        denial = {"code": call["refusal"], **details}
        if denial not in denials and call["refusal"] not in _NO_DENIALS:
            denials.append(denial)
    return denials
