"""Changing a policy's text without losing its owner's comments and layout."""

import contextlib
import re
from collections.abc import Callable

import msgspec
import tomli_w

from attest.errors import BadInput
from attest.policy.model import FORMAT, Grant, Policy
from attest.policy.parse import parse_policy, read_grant

EMPTY_POLICY = f"format = {FORMAT}\n"

# A grant's header, with the comment lines directly above it.
_GRANT_START = re.compile(r"^(?:[ \t]*#.*\n)*[ \t]*\[\[[ \t]*grant[ \t]*\]\]", re.MULTILINE)


def checked(grant: Grant) -> Grant:
    """Hold a grant that a program made to the rules of one that was typed."""
    return read_grant(_table(grant))


def grant_text(grant: Grant) -> str:
    table = _table(grant)
    inner = {key: table.pop(key) for key in ("pcrs", "relay") if key in table}
    text = f"[[grant]]\n{tomli_w.dumps(table)}"
    return text + tomli_w.dumps({"grant": inner}, multiline_strings=True) if inner else text


def with_grant(text: str, policy: Policy, grant: Grant, drop: Callable[[Grant], bool]) -> str:
    """The text of `policy`, less the grants that `drop` picks, with `grant` at its end."""
    wanted = (*(old for old in policy.grants if not drop(old)), grant)
    starts = [match.start() for match in _GRANT_START.finditer(text)]
    if len(starts) == len(policy.grants):
        head, *blocks = (text[a:b] for a, b in zip([0, *starts], [*starts, None], strict=True))
        kept = "".join(
            block for block, old in zip(blocks, policy.grants, strict=True) if not drop(old)
        )
        edited = f"{(head + kept).rstrip()}\n\n{grant_text(grant)}"
        with contextlib.suppress(BadInput):
            if parse_policy(edited).grants == wanted:
                return edited
    # Inline tables, or a header inside a string: keep the meaning, at the cost of the layout.
    return "\n".join([EMPTY_POLICY, *map(grant_text, wanted)])


def _table(grant: Grant) -> dict[str, object]:
    """As TOML would read it, less the keys that have their default values."""
    written = msgspec.json.decode(msgspec.json.encode(grant))
    defaults = Grant(agent="")
    table = {key: written[key] for key in written if getattr(grant, key) != getattr(defaults, key)}
    table |= {key: getattr(grant, key) for key in ("expires", "tcb_grace_until") if key in table}
    if "renew" in table or "lifetime" in table:
        table |= {"renew": grant.renew, "lifetime": grant.lifetime}
    return table
