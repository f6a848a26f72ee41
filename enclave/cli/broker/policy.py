"""policy show, set, history and explain."""

import re
from pathlib import Path

from attest.broker.admin import Admin
from attest.policy import Decision, Facts, Grant, load_policy_text, parse_policy
from attest.policy.relaying import unbudgeted
from enclave.cli.broker.common import Arguments, Commands, report, when
from enclave.cli.output import table

# `show` writes this line and `set` takes it out again, so that no edit undoes a later change.
_BASE_LINE = "# Based on policy version {}. `policy set` refuses to undo a later change.\n"
_BASE = re.compile(r"^# Based on policy version ([0-9]{1,18})\b.*\n?", re.MULTILINE)


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    policy = commands.group("policy", "read, replace and try out the policy")
    parser = policy.add("show", "print the policy as TOML", _show)
    parser.add_argument("--version", type=int, metavar="N", help="an earlier version")
    parser = policy.add("set", "replace the policy with a file", _set)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--dry-run", action="store_true", help="check it; change nothing")
    policy.add("history", "list the policy's versions", _history)
    parser = policy.add("explain", "decide again, rule by rule: the last refusal", _explain)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--lease", metavar="ID", help="a lease instead")
    which.add_argument("--record", type=int, metavar="N", help="this refusal in the audit log")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="try this policy")


async def _show(arguments: Arguments, admin: Admin) -> None:
    current = (await admin.policy_history())[-1].version
    text = await admin.policy(current if arguments.version is None else arguments.version)
    shown = _BASE_LINE.format(current) + text.rstrip("\n").expandtabs(4)
    report(arguments, shown, policy=text, based_on=current)


async def _set(arguments: Arguments, admin: Admin) -> None:
    text = load_policy_text(arguments.file)
    based_on = min(map(int, _BASE.findall(text)), default=None)
    text = _BASE.sub("", text)
    grants = parse_policy(text).grants
    withdrawn = _code(parse_policy(await admin.policy()).grants) - _code(grants)
    stopped = await admin.check_policy(text, based_on=based_on)
    version = None if arguments.dry_run else await admin.set_policy(text, based_on=based_on)
    head = f"Policy version {version} is in force" if version else "The policy can be used"
    lines = [f"{head}, with {len(grants)} grant(s)."]
    lines += [f"It no longer allows {code}." for code in sorted(withdrawn)]
    lines += [f"It refuses the running lease {lease}: {why}" for lease, why in stopped.items()]
    lines += [
        f"{grant.agent}/{name} has no budget, which a hardware broker would refuse."
        for grant in grants
        for name in unbudgeted(grant)
    ]
    report(arguments, "\n".join(lines), version=version, grants=grants, refuses=stopped)


def _code(grants: tuple[Grant, ...]) -> set[str]:
    return {
        f"{grant.agent} with {code}"
        for grant in grants
        for code in (
            [f"signer {grant.mrsigner}"]
            if grant.measurements is None
            else [f"measurement {each}" for each in grant.measurements]
        )
    }


async def _history(arguments: Arguments, admin: Admin) -> None:
    versions = await admin.policy_history()
    rows = [(each.version, when(each.created), each.author) for each in versions]
    report(arguments, table(["version", "set", "by"], rows, ""), versions=versions)


async def _explain(arguments: Arguments, admin: Admin) -> int:
    text = load_policy_text(arguments.policy) if arguments.policy else None
    facts, decision = await admin.explain(
        lease=arguments.lease, record=arguments.record, policy=text
    )
    refusal = decision.refusal
    fields = {"code": refusal.code, "reason": refusal.detail} if refusal else {}
    explanation = _explanation(facts, decision)
    report(arguments, explanation, ok=not refusal, facts=facts, grants=decision.grants, **fields)
    return 1 if refusal else 0


def _explanation(facts: Facts, decision: Decision) -> str:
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
