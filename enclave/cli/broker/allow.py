"""`allow`: turn a bundle's manifest and the owner's options into a grant."""

import shlex
import time
from pathlib import Path
from typing import Any

from attest.base.documents import parse_duration
from attest.broker.admin import Admin
from attest.broker.admin.policy import Allowed
from attest.errors import BadInput, Refused
from attest.policy import Grant, parse_policy
from attest.policy.carry import RESTRICTIONS
from attest.policy.model import ANY_PLATFORM, NO_BUDGET
from attest.policy.parse import read_grant
from attest.policy.relaying import budget_refusal
from attest.policy.widening import additions, widening_refusal
from enclave.cli.broker.common import Arguments, Commands, duration, when
from enclave.cli.broker.warnings import report_with_warnings
from enclave.config import BundleConfig
from enclave.manifest.exposure import Exposure, exposures, unwaived

# Options of `allow` that are keys of a grant: the option, the key, its value's name, its meaning.
_LISTS = (
    ("--tcb", "tcb", "STATUS", "accept this TCB status, besides UpToDate"),
    ("--advisory", "advisories", "ID", "accept this advisory"),
    ("--ppid", "ppids", "HEX", "only on this SGX platform"),
    ("--host", "hosts", "NAME", "only on this enrolled host"),
    ("--audience", "audiences", "NAME", "let it have tokens for this service"),
)
_SWITCHES = (
    ("--tpm", "tpm", "require a TPM, whatever it declares"),
    ("--paired", "paired", "require a TPM enrolled with a PPID"),
    ("--secure-boot", "secure_boot", "require Secure Boot"),
    ("--require-job", "job", "a job for each run"),
)


def register(commands: Commands) -> None:
    """Add the command to `enclave broker`."""
    parser = commands.add("allow", "grant a bundle the secrets that it declares", _allow)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--only", action="store_true", help="withdraw the agent's other grants")
    parser.add_argument("--dry-run", action="store_true", help="show the grant; change nothing")
    parser.add_argument(
        "--waive",
        metavar="NAME",
        action="append",
        help="accept a risk: one that `enclave inspect` names, budget:SECRET, or platforms",
    )
    parser.add_argument(
        "--drop",
        metavar="NAME",
        action="append",
        help="do not carry this restriction over from earlier grants, such as expires; or all",
    )
    parser.add_argument(
        "--widen",
        action="store_true",
        help="relay a key to another server, or give back what the policy took from this bundle",
    )
    for option, key, value, meaning in _LISTS:
        parser.add_argument(option, dest=key, metavar=value, action="append", help=meaning)
    parser.add_argument("--pcr", metavar="N=HEX", action="append", help="require this PCR value")
    for option, key, meaning in _SWITCHES:
        parser.add_argument(option, dest=key, action="store_true", default=None, help=meaning)
    parser.add_argument("--tcb-grace", metavar="TIME", help="after Intel lowers a rating (30d)")
    parser.add_argument("--tcb-grace-until", metavar="DATE", help="extend every such grace to then")
    parser.add_argument("--expires", metavar="WHEN", help="a date, or a time from now such as 30d")
    parser.add_argument("--max-leases", type=int, metavar="N", help="cap concurrent runs")
    parser.add_argument("--renew", type=duration, metavar="TIME", help="attest this often (1m)")
    parser.add_argument("--lifetime", type=duration, metavar="TIME", help="lapse after this (5m)")
    parser.add_argument("--max-requests", type=int, metavar="N", help="per relayed secret")
    parser.add_argument("--max-bytes", metavar="SIZE", help="per relayed secret, such as 100MiB")
    parser.add_argument("--why", metavar="TEXT", help="a remark to keep with the grant")


async def _allow(arguments: Arguments, admin: Admin) -> None:
    from enclave.backends.measuring import read_bundle

    bundle = read_bundle(arguments.bundle)
    config = bundle.config
    asked = _asked(config, bundle.measurement, arguments)
    terms: dict[str, Any] = {"only": arguments.only, "override": _overridden(asked, arguments)}
    identity = await admin.identify()
    if config.broker != identity:
        raise Refused(
            "wrong-broker",
            f"The bundle pins broker {config.broker.fingerprint}; this is {identity.fingerprint}.",
            "Build it with `--broker` and this broker's identity.json.",
        )
    earlier = [old for old in parse_policy(await admin.policy()).grants if old.agent == asked.agent]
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
    grant, exposed = allowed.grant, exposures(config)
    rows = [
        *_describe(grant, simulated=identity.simulated),
        *_reach(config),
        *(("exposed", f"{each.name}: {each.risk}") for each in exposed),
        ("carried over", ", ".join(allowed.carried)),
        ("new", ", ".join(additions(grant, earlier))),
    ]
    notes = [
        *await _missing(admin, grant, simulated=identity.simulated),
        *(f"{each.cause}\n{each.remedy}" for each in demands),
        *advice,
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


def _asked(config: BundleConfig, measurement: str, arguments: Arguments) -> Grant:
    """What the manifest and the options come to, before any earlier grant is consulted."""
    waivable = [ANY_PLATFORM, *(NO_BUDGET + name for name in config.relays)]
    grant = read_grant(
        {
            **_with_budgets(config.grant_table(measurement), arguments),
            "tpm": config.tpm or bool(arguments.tpm),
            "waive": [name for name in waivable if name in _items(arguments.waive)],
            **_conditions(arguments),
        }
    )
    if grant.expires and grant.expires.timestamp() <= time.time():
        raise BadInput(
            f"The grant would have expired at {when(grant.expires.timestamp())}.",
            "Give --expires a later date, or a time from now such as 30d.",
        )
    return grant


def _overridden(asked: Grant, arguments: Arguments) -> list[str]:
    """What the owner typed replaces an earlier value. What the manifest proposes does not."""
    typed = [key for key in RESTRICTIONS if getattr(arguments, key, None) is not None]
    return [*typed, *(f"pcrs.{index}" for index in asked.pcrs), *_items(arguments.drop)]


def _items(words: list[str] | None) -> list[str]:
    return [item.strip() for word in words or () for item in word.split(",")]


def _demands(
    config: BundleConfig, grant: Grant, arguments: Arguments
) -> tuple[list[Refused], list[str]]:
    """What stands in the way here, and what would at a hardware broker."""
    demands, advice = [], []
    open_risks = unwaived(exposures(config), arguments.waive or ())
    # Pure simulation hides nothing from the host, so there a waiver would mean nothing.
    if open_risks and (config.gramine or not config.broker.simulated):
        demands.append(_waiver_needed(open_risks))
    if refusal := budget_refusal(grant):
        if config.broker.simulated:
            advice.append(f"{refusal.cause} A hardware broker would refuse that. {refusal.remedy}")
        else:
            demands.append(refusal)
    return demands, advice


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
    keys = (
        *("paired", "secure_boot", "job", "max_leases", "renew", "lifetime"),
        *("tcb_grace", "tcb_grace_until", "why"),
    )
    chosen = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    for _, key, _, _ in _LISTS:
        if words := getattr(arguments, key):
            chosen[key] = _items(words)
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
    unnamed = "any" if simulated or ANY_PLATFORM in grant.waive else "any that is confirmed"
    signer = f"{grant.mrsigner}, product {grant.product}, SVN {grant.min_svn} or more"
    return [
        ("measurement", ", ".join(grant.measurements or ())),
        ("signer", signer if grant.mrsigner else ""),
        ("clean room", ", ".join(grant.rooms)),
        ("secrets", ", ".join(grant.secrets) or "none"),
        *(("relayed", f"{name} to {rule.summary}") for name, rule in grant.relay.items()),
        ("tokens for", ", ".join(grant.audiences)),
        ("TCB", ", ".join([*grant.tcb, *grant.advisories])),
        ("TCB grace", grace),
        ("platforms", ", ".join(grant.ppids or [unnamed])),
        ("waived", ", ".join(grant.waive)),
        ("TPM", ", ".join(tpm)),
        ("hosts", ", ".join(grant.hosts or ["any that is enrolled" if grant.tpm else "any"])),
        *((f"PCR {index}", " or ".join(values)) for index, values in grant.pcrs.items()),
        ("job", "required for each run" if grant.job else ""),
        ("leases", f"renewed every {grant.renew:g} s, lapsing after {grant.lifetime:g} s{cap}"),
        ("expires", when(grant.expires.timestamp()) if grant.expires else "never"),
    ]


def _reach(config: BundleConfig) -> list[tuple[str, str]]:
    files = [
        f"{each.path} ({'sealed ' if each.sealed else ''}{each.mode})" for each in config.files
    ]
    return [
        ("network", ", ".join(f"{rule.host}:{rule.port}" for rule in config.network) or "none"),
        ("files", ", ".join(files) or "none"),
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
    if needs_confirmed and all(each.state != "confirmed" for each in await admin.platforms()):
        notes.append("No SGX platform is confirmed yet: enclave broker platforms confirm PPID")
    return notes
