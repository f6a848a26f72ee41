"""allow, and policy show, set, history and explain."""

import shlex
import time
from pathlib import Path
from typing import Any

from attest.broker.admin import Admin
from attest.documents import parse_duration
from attest.errors import BadInput, Refused
from attest.policy import Decision, Facts, Grant, load_policy_text, parse_policy
from attest.policy.parse import read_grant
from enclave.cli.broker.common import (
    Arguments,
    Commands,
    command,
    connect,
    duration,
    group,
    report,
    when,
)
from enclave.cli.output import table
from enclave.exposure import Exposure, exposures, unwaived

# Options of `allow` that are keys of a grant: the option, the key, its value's name, its meaning.
_LISTS = (
    ("--tcb", "tcb", "STATUS", "accept this TCB status, besides UpToDate"),
    ("--advisory", "advisories", "ID", "accept this advisory"),
    ("--ppid", "ppids", "HEX", "only on this SGX platform"),
    ("--host", "hosts", "NAME", "only on this enrolled host"),
    ("--audience", "audiences", "NAME", "let it have tokens for this service"),
)


def register(commands: Commands) -> None:
    parser = command(commands, "allow", "grant a bundle the secrets that it declares", _allow)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--only", action="store_true", help="withdraw the agent's other grants")
    parser.add_argument("--dry-run", action="store_true", help="show the grant; change nothing")
    parser.add_argument(
        "--waive",
        metavar="NAME",
        action="append",
        help="accept that the host can see or change this, as `enclave inspect` names it",
    )
    for option, key, value, meaning in _LISTS:
        parser.add_argument(option, dest=key, metavar=value, action="append", help=meaning)
    parser.add_argument("--pcr", metavar="N=HEX", action="append", help="require this PCR value")
    parser.add_argument("--tpm", action="store_true", help="require a TPM, whatever it declares")
    parser.add_argument("--paired", action="store_true", help="require a TPM enrolled with a PPID")
    parser.add_argument("--secure-boot", action="store_true", help="require Secure Boot")
    parser.add_argument("--require-job", dest="job", action="store_true", help="a job for each run")
    parser.add_argument("--expires", metavar="WHEN", help="a date, or a time from now such as 30d")
    parser.add_argument("--max-leases", type=int, metavar="N", help="cap concurrent runs")
    parser.add_argument("--renew", type=duration, metavar="TIME", help="attest this often (1m)")
    parser.add_argument("--lifetime", type=duration, metavar="TIME", help="lapse after this (5m)")
    parser.add_argument("--max-requests", type=int, metavar="N", help="per relayed secret")
    parser.add_argument("--max-bytes", metavar="SIZE", help="per relayed secret, such as 100MiB")
    parser.add_argument("--why", metavar="TEXT", help="a remark to keep with the grant")

    policy = group(commands, "policy", "read, replace and try out the policy")
    parser = command(policy, "show", "print the policy as TOML", _show)
    parser.add_argument("--version", type=int, metavar="N", help="an earlier version")
    parser = command(policy, "set", "replace the policy with a file", _set)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--dry-run", action="store_true", help="check it; change nothing")
    command(policy, "history", "list the policy's versions", _history)
    parser = command(policy, "explain", "decide again, rule by rule: the last refusal", _explain)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--lease", metavar="ID", help="a lease instead")
    which.add_argument("--record", type=int, metavar="N", help="this refusal in the audit log")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="try this policy")


async def _allow(arguments: Arguments) -> None:
    from enclave.bundle.read import read_bundle

    bundle = read_bundle(arguments.bundle)
    config = bundle.config
    exposed = exposures(config)
    grant = read_grant(
        {
            **_with_budgets(config.grant_table(bundle.measurement), arguments),
            "tpm": config.tpm or arguments.tpm,
            **_conditions(arguments),
        }
    )
    async with connect(arguments) as admin:
        identity = await admin.identify()
        if config.broker != identity:
            raise Refused(
                "wrong-broker",
                f"The bundle pins broker {config.broker.fingerprint}; "
                f"this is {identity.fingerprint}.",
                "Build it with `--broker` and this broker's identity.json.",
            )
        files = [f"{each.path} ({'sealed ' * each.sealed}{each.mode})" for each in config.files]
        rows = [
            *_describe(grant),
            ("network", ", ".join(f"{rule.host}:{rule.port}" for rule in config.network) or "none"),
            ("files", ", ".join(files) or "none"),
        ]
        rows += [("exposed", f"{each.name}: {each.risk}") for each in exposed]
        notes, version = await _unset_secrets(admin, grant), None
        # Pure simulation hides nothing from the host, so there a waiver would mean nothing.
        open_risks = unwaived(exposed, arguments.waive or ())
        if open_risks and (config.gramine or not identity.simulated):
            if not arguments.dry_run:
                raise _waiver_needed(open_risks)
            notes.append(_waiver_needed(open_risks).remedy)
        if not arguments.dry_run:
            allowed = await admin.allow(grant, only=arguments.only)
            version = allowed.version
            if allowed.replaced:
                notes.append(
                    f"It replaces {len(allowed.replaced)} earlier grant(s), conditions and all."
                )
    head = f"Allowed {grant.agent}, in policy version {version}" if version else "Would allow"
    lines = [f"{head}{' (SIMULATED)' * identity.simulated}:"]
    lines += [f"  {name:<12} {value}" for name, value in rows]
    fields = {"measurement": bundle.measurement, "grant": grant, "version": version}
    report(arguments, "\n".join(lines + notes), notes=notes, exposures=exposed, **fields)


def _waiver_needed(risks: list[Exposure]) -> Refused:
    listed = "".join(f"\n  {each.name}: {each.risk}" for each in risks)
    options = " ".join(f"--waive {shlex.quote(each.name)}" for each in risks)
    return Refused(
        "waiver-needed",
        f"Even with SGX, a hostile host could see or change these:{listed}",
        f"What the host writes can hijack the agent. To accept that, add: {options}",
    )


def _with_budgets(table: dict[str, Any], arguments: Arguments) -> dict[str, Any]:
    given = {key: getattr(arguments, key) for key in ("max_requests", "max_bytes")}
    budgets = {key: value for key, value in given.items() if value is not None}
    if budgets and not table["relay"]:
        raise BadInput("The bundle relays no secret.", "Give one `relay`, or leave the budget out.")
    return table | {"relay": {name: rule | budgets for name, rule in table["relay"].items()}}


def _conditions(arguments: Arguments) -> dict[str, Any]:
    keys = ("paired", "secure_boot", "job", "max_leases", "renew", "lifetime", "why")
    chosen = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    for _, key, _, _ in _LISTS:
        if words := getattr(arguments, key):
            chosen[key] = [item.strip() for word in words for item in word.split(",")]
    if "tcb" in chosen:
        chosen["tcb"].insert(0, "UpToDate")
    for word in arguments.pcr or ():
        index, _, value = word.partition("=")
        chosen.setdefault("pcrs", {}).setdefault(index, []).append(value)
    if arguments.expires is not None:
        try:
            chosen["expires"] = when(time.time() + parse_duration(arguments.expires))
        except BadInput:
            chosen["expires"] = arguments.expires
    return chosen


def _describe(grant: Grant) -> list[tuple[str, str]]:
    tpm = ["required" if grant.tpm else "not required"]
    tpm += ["paired with its platform"] * grant.paired + ["Secure Boot on"] * grant.secure_boot
    cap = "" if grant.max_leases is None else f", at most {grant.max_leases} at once"
    rows = [
        ("measurement", ", ".join(grant.measurements or ())),
        ("clean room", ", ".join(grant.rooms)),
        ("secrets", ", ".join(grant.secrets) or "none"),
        *(("relayed", f"{name} to {rule.summary}") for name, rule in grant.relay.items()),
        ("tokens for", ", ".join(grant.audiences)),
        ("TCB", ", ".join([*grant.tcb, *grant.advisories])),
        ("platforms", ", ".join(grant.ppids or ["any"])),
        ("TPM", ", ".join(tpm)),
        ("hosts", ", ".join(grant.hosts or ["any that is enrolled" if grant.tpm else "any"])),
        *((f"PCR {index}", " or ".join(values)) for index, values in grant.pcrs.items()),
        ("job", "required for each run" * grant.job),
        ("leases", f"renewed every {grant.renew:g} s, lapsing after {grant.lifetime:g} s{cap}"),
        ("expires", when(grant.expires.timestamp()) if grant.expires else "never"),
    ]
    return [(name, value) for name, value in rows if value]


async def _unset_secrets(admin: Admin, grant: Grant) -> list[str]:
    stored = {secret.name for secret in await admin.secrets() if secret.agent == grant.agent}
    return [
        f"{name} has no value yet: enclave broker secret set {grant.agent}/{name}"
        for name in grant.secrets
        if name not in stored
    ]


async def _show(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        text = await admin.policy(arguments.version)
    report(arguments, text.rstrip("\n").expandtabs(4), policy=text)


async def _set(arguments: Arguments) -> None:
    text = load_policy_text(arguments.file)
    grants = parse_policy(text).grants
    async with connect(arguments) as admin:
        live = [lease.id for lease in await admin.leases() if lease.state == "live"]
        refusals = {id_: (await admin.explain(lease=id_, policy=text))[1].refusal for id_ in live}
        version = None if arguments.dry_run else await admin.set_policy(text)
    stopped = {lease: refusal.detail for lease, refusal in refusals.items() if refusal}
    head = f"Policy version {version} is in force" if version else "The policy can be used"
    lines = [f"{head}, with {len(grants)} grant(s)."]
    lines += [f"It refuses the running lease {lease}: {why}" for lease, why in stopped.items()]
    report(arguments, "\n".join(lines), version=version, grants=grants, refuses=stopped)


async def _history(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        versions = await admin.policy_history()
    rows = [(each.version, when(each.created), each.author) for each in versions]
    report(arguments, table(["version", "set", "by"], rows, ""), versions=versions)


async def _explain(arguments: Arguments) -> int:
    text = load_policy_text(arguments.policy) if arguments.policy else None
    async with connect(arguments) as admin:
        facts, decision = await admin.explain(
            lease=arguments.lease, record=arguments.record, policy=text
        )
    refusal = decision.refusal
    fields = {"code": refusal.code, "reason": refusal.detail} if refusal else {}
    story = _story(facts, decision)
    report(arguments, story, ok=not refusal, facts=facts, grants=decision.grants, **fields)
    return 1 if refusal else 0


def _story(facts: Facts, decision: Decision) -> str:
    lines = [f"{facts.agent} asks for: {', '.join(facts.secrets) or 'no secret'}"]
    for result in decision.grants:
        lines.append(
            f"Grant {result.number}, for: {', '.join(result.grant.secrets) or 'no secret'}"
        )
        lines += [
            f"  {'pass' if finding.passed else 'FAIL'}  {finding.rule:<12} {finding.detail}"
            for finding in result.findings
        ]
    if refusal := decision.refusal:
        return "\n".join([*lines, f"Refused ({refusal.code}): {refusal.detail}", refusal.remedy])
    return "\n".join([*lines, "Allowed."])
