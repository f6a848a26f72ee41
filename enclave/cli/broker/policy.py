"""policy show, set, history and explain."""

import re

from attest.broker.admin import Admin
from attest.policy import Grant, load_policy_text, parse_policy
from attest.policy.relaying import unbudgeted
from enclave.cli.broker.common import Arguments, report, when
from enclave.cli.broker.vm_terms import describe_claims
from enclave.cli.output import table
from enclave.cli.subcommands import command, file_option, flag, one_of, option

# `show` writes this line and `set` takes it out again, so that no edit undoes a later change.
_BASE_LINE = "# Based on policy version {}. `policy set` refuses to undo a later change.\n"
_BASE = re.compile(r"^# Based on policy version ([0-9]{1,18})\b.*\n?", re.MULTILINE)


@command("policy show", "print the policy as TOML")
@option("--version", "N", "an earlier version", type=int)
async def _show(arguments: Arguments, admin: Admin) -> None:
    current = (await admin.policy_history())[-1].version
    text = await admin.policy(current if arguments.version is None else arguments.version)
    shown = _BASE_LINE.format(current) + text.rstrip("\n").expandtabs(4)
    report(arguments, shown, policy=text, based_on=current)


@command("policy set", "replace the policy with a file")
@file_option("file")
@flag("--dry-run", "check it; change nothing")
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
    signed = {f"{g.agent} with signer {g.mrsigner}" for g in grants if g.measurements is None}
    measured = {f"{g.agent} with measurement {m}" for g in grants for m in g.measurements or ()}
    return signed | measured


@command("policy history", "list the policy's versions")
async def _history(arguments: Arguments, admin: Admin) -> None:
    versions = await admin.policy_history()
    rows = [(each.version, when(each.created), each.author) for each in versions]
    report(arguments, table(["version", "set", "by"], rows, ""), versions=versions)


@command("policy explain", "decide again, rule by rule: the last refusal")
@one_of(
    option("--lease", "ID", "a lease instead"),
    option("--record", "N", "this refusal in the audit log", type=int),
)
@file_option("--policy", "try this policy")
async def _explain(arguments: Arguments, admin: Admin) -> int:
    text = load_policy_text(arguments.policy) if arguments.policy else None
    facts, decision = await admin.explain(
        lease=arguments.lease, record=arguments.record, policy=text
    )
    lines = [f"{facts.agent} asks for: {', '.join(facts.secrets) or 'no secret'}"]
    lines += describe_claims(facts)
    for result in decision.grants:
        secrets = ", ".join(result.grant.secrets) or "no secret"
        lines.append(f"Grant {result.number}, for: {secrets}")
        for each in result.findings:
            lines.append(f"  {'pass' if each.passed else 'FAIL'}  {each.rule:<12} {each.detail}")
    refusal = decision.refusal
    fields = {"code": refusal.code, "reason": refusal.detail} if refusal else {}
    end = f"Refused ({refusal.code}): {refusal.detail}\n{refusal.remedy}" if refusal else "Allowed."
    text = "\n".join([*lines, end])
    report(arguments, text, ok=not refusal, facts=facts, grants=decision.grants, **fields)
    return 1 if refusal else 0
