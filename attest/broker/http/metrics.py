"""Prometheus's text format. No label comes from a caller, so none needs escaping."""

from collections import Counter
from collections.abc import Mapping

from attest.broker.http.handling import Router
from attest.broker.http.listener import Listener
from attest.broker.service import Broker
from attest.broker.store.audit import count_entries
from attest.broker.store.leases import count_all_live
from attest.broker.store.schema import Queries


async def metrics_text(broker: Broker, router: Router, listener: Listener) -> str:
    """The body of the reply to GET /metrics."""
    core = broker.core

    def from_store(db: Queries) -> tuple[int, int, int]:
        live = count_all_live(db, core.lease_time(db))
        return live, count_entries(db), core.settings(db).policy_version

    live, records, policy = await core.store.read(from_store)
    requests = {
        f'{{route="{route}",outcome="{outcome}"}}': count
        for (route, outcome), count in sorted(router.outcomes.items())
    }
    expiries = {
        '{{tee="{}",fmspc="{}",ca="{}"}}'.format(*held.family): held.expires.timestamp()
        for held in await broker.collateral()
    }
    notices = await broker.warnings()
    warnings = Counter(f'{{code="{notice.code}"}}' for notice in notices)
    ends = [each.deadline for each in notices if each.code == "tcb-grace" and each.deadline]
    grace = {"": min(ends).timestamp()} if ends else {}
    return "".join(
        [
            _family("requests_total", "Public requests, by `ok` or the error's code.", requests),
            _family("connections", "Open public connections.", len(listener.peers)),
            _family("connections_dropped_total", "Dropped to make room.", listener.dropped),
            _family("live_leases", "Leases that have neither lapsed nor ended.", live),
            _family("audit_records_total", "Records in the audit log.", records),
            _family("policy_version", "The policy in force.", policy),
            _family(
                "collateral_expiry_seconds", "When collateral expires, in Unix time.", expiries
            ),
            _family("warnings", "What `enclave broker warnings` lists, by code.", warnings),
            _family("tcb_grace_end_seconds", "When the next grace ends, in Unix time.", grace),
            _family(
                "simulated", "1 if it trusts simulated platforms.", int(core.identity.simulated)
            ),
        ]
    )


def _family(name: str, meaning: str, samples: Mapping[str, float] | int) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    name = f"enclave_broker_{name}"
    labelled = {"": samples} if isinstance(samples, int) else samples
    lines = [f"{name}{labels} {value}\n" for labels, value in labelled.items()]
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{''.join(lines)}"
