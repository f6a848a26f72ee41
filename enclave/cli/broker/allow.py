"""`allow`: turn a bundle's manifest and the owner's options into a grant."""

import shlex
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from attest.base.documents import parse_duration
from attest.broker.admin import Admin
from attest.broker.admin.policy import Allowed
from attest.errors import BadInput, Refused
from attest.evidence.verifier import tee_suffix
from attest.policy import Grant, parse_policy
from attest.policy.carry import RESTRICTIONS, read_restrictions
from attest.policy.model import ANY_PLATFORM, AUDIT_HOOK, NO_BUDGET
from attest.policy.parse import read_grant
from attest.policy.relaying import budget_refusal, token_secrets
from attest.policy.widening import additions, widening_refusal
from attest.tees import TEES
from enclave.cli.broker.common import Arguments, duration, report_with_warnings, when
from enclave.cli.broker.vm_terms import describe_terms, stored_vtpm_refusal, vm_options, vm_terms
from enclave.cli.subcommands import command, flag, option, repeated
from enclave.config import BundleConfig
from enclave.manifest.exposure import exposures, public_ports, unwaived


@command("allow", "grant a bundle the secrets that it declares")
@option("bundle", "BUNDLE", type=Path)
@flag("--only", "withdraw the agent's other grants")
@flag("--dry-run", "show the grant; change nothing")
@repeated(
    "--waive",
    "NAME",
    "accept a risk: one that `enclave inspect` names, budget:SECRET, platforms or stored-vtpm",
)
@repeated(
    "--drop",
    "NAME",
    "do not carry this restriction over from earlier grants, such as expires; or all",
)
@flag(
    "--widen", "relay a key to another server, or give back what the policy took from this bundle"
)
@repeated("--tcb", "STATUS", "accept this TCB status, besides UpToDate")
@repeated("--advisory", "ID", "accept this advisory", dest="advisories")
@repeated("--ppid", "HEX", "only on this chip", dest="ppids")
@repeated("--host", "NAME", "only on this enrolled host", dest="hosts")
@repeated("--audience", "NAME", "let it have tokens for this service", dest="audiences")
@repeated("--pcr", "N=HEX", "require this PCR value")
@flag("--tpm", "require a TPM, whatever it declares", default=None)
@flag("--paired", "require a TPM enrolled with a PPID", default=None)
@flag("--secure-boot", "require Secure Boot", default=None)
@flag("--require-job", "a job for each run", dest="job", default=None)
@option("--tcb-grace", "TIME", "after Intel lowers a rating (30d)")
@option("--tcb-grace-until", "DATE", "extend every such grace to then")
@option("--expires", "WHEN", "a date, or a time from now such as 30d")
@option("--max-leases", "N", "cap concurrent runs", type=int)
@option("--renew", "TIME", "attest this often (1m)", type=duration)
@option("--lifetime", "TIME", "lapse after this (5m)", type=duration)
@option("--max-requests", "N", "per relayed secret", type=int)
@option("--max-bytes", "SIZE", "per relayed secret, such as 100MiB")
@option("--max-tokens", "N", "per relayed secret that buys tokens", type=int)
@option("--per", "TIME", "renew the budgets this often, such as 30d", type=duration)
@option("--why", "TEXT", "a remark to keep with the grant")
@vm_options
async def _allow(arguments: Arguments, admin: Admin) -> None:
    from enclave.backends.measuring import read_bundle

    bundle = read_bundle(arguments.bundle)
    config = bundle.config
    identity = await admin.identify()
    if config.broker != identity:
        raise Refused(
            "wrong-broker",
            f"The bundle pins broker {config.broker.fingerprint}; this is {identity.fingerprint}.",
            "Build it with `--broker` and this broker's identity.json.",
        )
    policy, dropped = parse_policy(await admin.policy()), _items(arguments.drop)
    earlier = [old for old in policy.grants if old.agent == config.agent.name]
    vm = vm_terms(arguments, config, earlier, read_restrictions(dropped))
    asked = _asked(config, config.grant_table(bundle.measurement) | vm.table, arguments)
    # What the owner typed replaces an earlier value. What the manifest proposes does not.
    typed = [key for key in RESTRICTIONS if getattr(arguments, key, None) is not None]
    override = [*typed, *vm.typed, *(f"pcrs.{index}" for index in asked.pcrs), *dropped]
    terms: dict[str, Any] = {"only": arguments.only, "override": override}
    allowed, version = await admin.preview_allow(asked, **terms), None
    demands, advice = _demands(config, allowed.grant, arguments)
    if not arguments.widen and (widening := widening_refusal(allowed.grant, earlier)):
        demands.append(widening)
    if not arguments.dry_run:
        if demands:
            causes, remedies = zip(*((each.cause, each.remedy) for each in demands), strict=True)
            raise Refused(demands[0].code, "\n".join(causes), "\n".join(remedies))
        allowed = await admin.allow(asked, **terms)
        version = allowed.version
    allowed = replace(allowed, carried=[*dict.fromkeys([*allowed.carried, *vm.carried])])
    grant, exposed = allowed.grant, exposures(config)
    files = [f"{f.path} ({'sealed ' if f.sealed else ''}{f.mode})" for f in config.files]
    rows = [
        *_describe(grant, simulated=identity.simulated),
        ("network", ", ".join(f"{rule.host}:{rule.port}" for rule in config.network) or "none"),
        ("files", ", ".join(files) or "none"),
        *(("exposed", f"{each.name}: {each.risk}") for each in exposed),
        ("carried over", ", ".join(allowed.carried)),
        ("new", ", ".join(additions(grant, earlier))),
    ]
    notes = [
        *await _missing(admin, grant, simulated=identity.simulated),
        *(f"{each.cause}\n{each.remedy}" for each in demands),
        *advice,
        *filter(None, [vm.note]),
        *_effects(config, allowed, earlier),
    ]
    head = f"Allowed {grant.agent}, in policy version {version}" if version else "Would allow"
    lines = [f"{head}{' (SIMULATED)' if identity.simulated else ''}:"]
    lines += [f"  {name:<12} {value}" for name, value in rows if value]
    await report_with_warnings(
        arguments,
        admin,
        "\n".join(lines + notes),
        measurement=bundle.measurement,
        grant=grant,
        version=version,
        carried=allowed.carried,
        refuses=allowed.refuses,
        notes=notes,
        exposures=exposed,
    )


def _asked(config: BundleConfig, table: dict[str, Any], arguments: Arguments) -> Grant:
    """What the manifest and the options come to, before any earlier grant is consulted."""
    budgets = _given(arguments, "max_requests", "max_bytes", "per")
    tokens = _given(arguments, "max_tokens")
    if (budgets or tokens) and not table["relay"]:
        raise BadInput("The bundle relays no secret.", "Give one `relay`, or leave the budget out.")
    table["relay"] = {name: rule | budgets for name, rule in table["relay"].items()}
    for name in token_secrets([config.relays]):
        table["relay"][name] |= tokens
    table["tpm"] = config.tpm or bool(arguments.tpm)
    waivable = [ANY_PLATFORM, *(NO_BUDGET + name for name in config.relays)]
    waivable += [AUDIT_HOOK] if config.relays and config.agent.audit_hook else []
    table["waive"] = [name for name in waivable if name in _items(arguments.waive)]
    grant = read_grant(table | _conditions(arguments))
    if grant.expires and grant.expires.timestamp() <= time.time():
        raise BadInput(
            f"The grant would have expired at {when(grant.expires.timestamp())}.",
            "Give --expires a later date, or a time from now such as 30d.",
        )
    return grant


def _given(arguments: Arguments, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(arguments, key)) is not None}


def _items(words: list[str] | None) -> list[str]:
    return [item.strip() for word in words or () for item in word.split(",")]


def _demands(
    config: BundleConfig, grant: Grant, arguments: Arguments
) -> tuple[list[Refused], list[str]]:
    """What stands in the way here, and what would at a hardware broker."""
    demands, advice = [], []
    # Pure simulation hides nothing from the host, but a public port is open to others too.
    hides = config.gramine or not config.broker.simulated
    risks = exposures(config) if hides else public_ports(config)
    if open_risks := unwaived(risks, arguments.waive or ()):
        listed = "".join(f"\n  {each.name}: {each.risk}" for each in open_risks)
        options = " ".join(f"--waive {shlex.quote(each.name)}" for each in open_risks)
        tee = "a confidential VM" if grant.terms else "SGX"
        cause = f"Even with {tee}, a hostile host could see or change these:{listed}"
        cause = cause if hides else f"These ports are public:{listed}"
        remedy = f"What {'the host writes' if hides else 'a caller sends'} can hijack the agent."
        remedy += f" To accept that, add: {options}"
        demands.append(Refused("waiver-needed", cause, remedy))
    refusals = budget_refusal(grant), stored_vtpm_refusal(grant, _items(arguments.waive))
    for refusal in filter(None, refusals):
        if config.broker.simulated:
            advice.append(f"{refusal.cause} A hardware broker would refuse that. {refusal.remedy}")
        else:
            demands.append(refusal)
    return demands, advice


def _conditions(arguments: Arguments) -> dict[str, Any]:
    chosen = _given(arguments, "paired", "secure_boot", "job", "max_leases", "renew", "lifetime")
    chosen |= _given(arguments, "tcb_grace", "tcb_grace_until", "why")
    lists = _given(arguments, "tcb", "advisories", "ppids", "hosts", "audiences")
    chosen |= {key: _items(words) for key, words in lists.items()}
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


def _describe(grant: Grant, *, simulated: bool) -> list[tuple[str, str]]:
    extras = {"paired with its platform": grant.paired, "Secure Boot on": grant.secure_boot}
    tpm = ["required" if grant.tpm else "not required", *filter(extras.get, extras)]
    cap = "" if grant.max_leases is None else f", at most {grant.max_leases} at once"
    grace = f"{grant.tcb_grace / 86400:g} days after Intel lowers a rating"
    if grant.tcb_grace_until:
        grace += f", and at least until {when(grant.tcb_grace_until.timestamp())}"
    is_rated = TEES[grant.tee].verifier.rates_tcb
    unnamed = "any" if simulated or ANY_PLATFORM in grant.waive else "any that is confirmed"
    signer = f"{grant.mrsigner}, product {grant.product}, SVN {grant.min_svn} or more"
    return [
        ("measurement", ", ".join(grant.measurements or ())),
        *describe_terms(grant),
        ("signer", signer if grant.mrsigner else ""),
        ("clean room", ", ".join(grant.rooms)),
        ("secrets", ", ".join(grant.secrets) or "none"),
        *(("relayed", f"{name} to {rule.summary}") for name, rule in grant.relay.items()),
        ("names", ", ".join(grant.names)),
        ("callers", ", ".join([*grant.callers, *(["anyone"] if grant.public else [])])),
        ("calls", ", ".join(grant.calls)),
        ("tokens for", ", ".join(grant.audiences)),
        ("TCB", ", ".join([*grant.tcb, *grant.advisories]) if is_rated else ""),
        ("TCB grace", grace if is_rated else ""),
        ("platforms", ", ".join(grant.ppids or [unnamed])),
        ("waived", ", ".join(grant.waive)),
        ("TPM", ", ".join(tpm)),
        ("hosts", ", ".join(grant.hosts or ["any that is enrolled" if grant.tpm else "any"])),
        *((f"PCR {index}", " or ".join(values)) for index, values in grant.pcrs.items()),
        ("job", "required for each run" if grant.job else ""),
        ("leases", f"renewed every {grant.renew:g} s, lapsing after {grant.lifetime:g} s{cap}"),
        ("expires", when(grant.expires.timestamp()) if grant.expires else "never"),
    ]


def _effects(config: BundleConfig, allowed: Allowed, earlier: list[Grant]) -> list[str]:
    notes = []
    if allowed.replaced:
        notes.append(f"It replaces {len(allowed.replaced)} earlier grant(s).")
    kept = [old for old in earlier if old not in (*allowed.replaced, allowed.grant)]
    code = set(allowed.grant.measurements or ())
    if any(old.measurements is None or code.intersection(old.measurements) for old in kept):
        notes.append("Another grant may admit this code on its own terms. --only withdraws it.")
    if allowed.carried:
        notes.append("To go without a restriction that was carried over, add --drop NAME.")
    if allowed.grant.tpm and not config.tpm:
        notes.append("The grant requires a TPM, and the bundle has tpm = false: it will not run.")
    return notes + [
        f"It refuses the running lease {lease}: {why}" for lease, why in allowed.refuses.items()
    ]


async def _missing(admin: Admin, grant: Grant, *, simulated: bool) -> list[str]:
    """What else a run will need."""
    stored = {secret.name for secret in await admin.secrets() if secret.agent == grant.agent}
    notes = [
        f"{name} has no value yet: enclave broker secret set {grant.agent}/{name}"
        for name in grant.secrets
        if name not in stored
    ]
    needs_confirmed = not simulated and grant.ppids is None and ANY_PLATFORM not in grant.waive
    if needs_confirmed and not any(
        each.state == "confirmed" and each.ppid.partition("@")[2] == tee_suffix(grant.tee)[1:]
        for each in await admin.platforms()
    ):
        command = f"enclave broker platforms confirm PPID{tee_suffix(grant.tee)}"
        notes.append(f"No {grant.tee.upper()} platform is confirmed yet: {command}")
    return notes
