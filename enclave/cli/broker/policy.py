"""policy show, set, history and explain."""

from pathlib import Path

from attest.policy import Decision, Facts, load_policy_text, parse_policy
from attest.policy.relaying import unbudgeted
from enclave.cli.broker.common import Arguments, Commands, command, connect, group, report, when
from enclave.cli.output import table


def register(commands: Commands) -> None:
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


async def _show(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        text = await admin.policy(arguments.version)
    report(arguments, text.rstrip("\n").expandtabs(4), policy=text)


async def _set(arguments: Arguments) -> None:
    text = load_policy_text(arguments.file)
    grants = parse_policy(text).grants
    async with connect(arguments) as admin:
        stopped = await admin.check_policy(text)
        version = None if arguments.dry_run else await admin.set_policy(text)
    head = f"Policy version {version} is in force" if version else "The policy can be used"
    lines = [f"{head}, with {len(grants)} grant(s)."]
    lines += [f"It refuses the running lease {lease}: {why}" for lease, why in stopped.items()]
    lines += [
        f"{grant.agent}/{name} has no budget, which a hardware broker would refuse."
        for grant in grants
        for name in unbudgeted(grant)
    ]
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
