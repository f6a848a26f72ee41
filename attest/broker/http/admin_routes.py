"""The admin listener's routes. Each needs a named credential."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import starmap

from aiohttp import web

from attest.broker.http.handling import Call, Route, Router, Routes
from attest.broker.http.listener import Listener
from attest.broker.remote import authenticate_admin, perform
from attest.broker.service import Broker
from attest.broker.store.audit import count_entries
from attest.broker.store.leases import count_all_live
from attest.broker.store.schema import Queries, Row
from attest.broker.store.spending import tallies_by_secret
from attest.evidence.messages import ADMIN_PATH

MAX_ADMIN_BYTES = 12 * 1024 * 1024  # a collateral archive, in base64


def admin_routes(broker: Broker, router: Router, public: Listener) -> Routes:
    """One route for every admin operation, and one for the metrics of the public listener."""

    async def operate(call: Call) -> object:
        return await perform(broker.core, call.caller, call.rest, call.read)

    async def metrics(call: Call) -> web.Response:
        await authenticate_admin(broker.core, call.caller)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=(await _metrics(broker, router, public)).encode(), headers=headers)

    return {
        ("POST", f"{ADMIN_PATH}/"): Route("admin", operate, MAX_ADMIN_BYTES),
        ("GET", "/metrics"): Route("metrics", metrics),
    }


async def _metrics(broker: Broker, router: Router, listener: Listener) -> str:
    """Prometheus's text format. Every label is a checked name, so none needs escaping."""
    core = broker.core

    def from_store(db: Queries) -> tuple[int, int, int]:
        live = count_all_live(db, core.lease_time(db))
        return live, count_entries(db), core.settings(db).policy_version

    live, records, policy = await core.store.read(from_store)
    bought = _bought(await core.store.read(tallies_by_secret))
    requests = {
        f'{{route="{route}",outcome="{outcome}"}}': count
        for (route, outcome), count in sorted(router.outcomes.items())
    }
    expiries = {
        _labelled(held.family.labels): held.expires.timestamp()
        for held in await broker.collateral()
    }
    notices = await broker.warnings()
    warnings = Counter(f'{{code="{notice.code}"}}' for notice in notices)
    ends = [each.deadline for each in notices if each.code == "tcb-grace" and each.deadline]
    grace = {"": min(ends).timestamp()} if ends else {}
    families = [
        ("requests_total", "Public requests, by `ok` or the error's code.", requests),
        ("connections", "Open public connections.", len(listener.peers)),
        ("connections_dropped_total", "Dropped to make room.", listener.dropped),
        ("live_leases", "Leases that have neither lapsed nor ended.", live),
        ("audit_records_total", "Records in the audit log.", records),
        ("policy_version", "The policy in force.", policy),
        ("collateral_expiry_seconds", "When collateral expires, in Unix time.", expiries),
        ("warnings", "What `enclave broker warnings` lists, by code.", warnings),
        ("tcb_grace_end_seconds", "When the next grace ends, in Unix time.", grace),
        ("model_calls_total", "Relayed calls that were metered.", bought["model"]),
        ("tokens_total", "Tokens charged: input, output, or unreported.", bought["tokens"]),
        ("tool_calls_total", "Relayed calls of an MCP server's tools.", bought["tool"]),
        ("approvals_total", "Calls that waited, by outcome and who decided.", bought["approval"]),
        ("approvals_waiting", "Calls that wait for the owner.", len(await broker.approvals())),
        ("simulated", "1 if it trusts simulated platforms.", int(core.identity.simulated)),
    ]
    return "".join(starmap(_family, families))


def _bought(tallies: list[Row]) -> dict[str, dict[str, int]]:
    """What `enclave broker budgets` shows, summed over each secret's jobs and measurements."""
    samples = defaultdict[str, dict[str, int]](dict)
    for agent, secret, kind, subject, calls, *tokens in tallies:
        whose = f'agent="{agent}",secret="{secret}"'
        if kind in ("model", "tool"):
            samples[kind][f'{{{whose},{kind}="{subject}"}}'] = calls
        else:
            samples["approval"][f'{{{whose},outcome="{kind}",by="{subject}"}}'] = calls
        if kind == "model":
            for part, count in zip(("input", "output", "unreported"), tokens, strict=True):
                samples["tokens"][f'{{{whose},model="{subject}",kind="{part}"}}'] = count
    return samples


def _labelled(labels: Mapping[str, str]) -> str:
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def _family(name: str, meaning: str, samples: Mapping[str, float] | int) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    name = f"enclave_broker_{name}"
    labelled = {"": samples} if isinstance(samples, int) else samples
    lines = [f"{name}{labels} {value}\n" for labels, value in labelled.items()]
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{''.join(lines)}"
