"""Changing a policy's text without losing its owner's comments and layout."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import tomli_w

from attest.base.documents import bounded_loads
from attest.errors import BadInput
from attest.policy import parse_policy
from attest.policy.model import FORMAT, Grant, Policy
from attest.policy.parse import read_grant

if TYPE_CHECKING:
    from tomlkit import TOMLDocument
    from tomlkit.items import AoT

EMPTY_POLICY = f"format = {FORMAT}\n"


def checked(grant: Grant) -> Grant:
    """Hold a grant that a program made to the rules of one that was typed."""
    return read_grant(_table(grant))


def grant_text(grant: Grant) -> str:
    """One grant as a [[grant]] table."""
    table = _table(grant)
    nested = [key for key in ("pcrs", "relay", *grant.terms) if isinstance(table.get(key), dict)]
    inner = {key: table.pop(key) for key in nested}
    text = f"[[grant]]\n{tomli_w.dumps(table)}"
    return text + tomli_w.dumps({"grant": inner}, multiline_strings=True) if inner else text


def with_grant(text: str, policy: Policy, grant: Grant, drop: Callable[[Grant], bool]) -> str:
    """The text of `policy`, less the grants that `drop` picks, with `grant` at its end."""
    wanted = (*(old for old in policy.grants if not drop(old)), grant)
    with suppress(BadInput, ValueError):
        edited = _edited(text, [i for i, old in enumerate(policy.grants) if drop(old)], grant)
        if parse_policy(edited).grants == wanted:
            return edited
    # Should tomlkit read a text otherwise than tomllib does, the meaning outranks the layout.
    return "\n".join([EMPTY_POLICY, *map(grant_text, wanted)])


def _edited(text: str, dropped: list[int], grant: Grant) -> str:
    import tomlkit  # slow to import, and a run edits no policy

    bounded_loads(text)  # tomlkit has no limits of its own
    document = tomlkit.parse(text)
    tables = document.get("grant", [])
    if isinstance(tables, tomlkit.items.AoT):
        _attach_comments(document, tables)
    for index in reversed(dropped):
        del tables[index]
    if isinstance(tables, tomlkit.items.Array):  # written inline: grant = [{ ... }]
        tables.append(_table(grant))
        return document.as_string()
    if not tables:
        document.pop("grant", None)
    return f"{document.as_string().rstrip()}\n\n{grant_text(grant)}"


def _attach_comments(document: "TOMLDocument", tables: "AoT") -> None:
    """Give each grant the comments directly above it, which tomlkit puts in the table before."""
    from tomlkit.items import AoT, Comment, Null, Table

    body = document.body
    end = next(index for index, (_, item) in enumerate(body) if isinstance(item, AoT))
    for table in tables.body:
        comments = []
        while end and isinstance(above := body[end - 1][1], Comment):
            end -= 1
            comments.append(above.as_string())
            body[end] = None, Null()
        table.trivia.indent = "".join(reversed(comments)) + table.trivia.indent
        body = table.value.body
        while body and isinstance(last := body[-1][1], Table):
            body = last.value.body
        end = len(body)


def _table(grant: Grant) -> dict[str, Any]:
    """As TOML would read it, less the keys that have their default values."""
    written = msgspec.json.decode(msgspec.json.encode(grant))
    defaults = Grant(agent="")
    table = {key: written[key] for key in written if getattr(grant, key) != getattr(defaults, key)}
    table |= {key: getattr(grant, key) for key in ("expires", "tcb_grace_until") if key in table}
    if "renew" in table or "lifetime" in table:
        table |= {"renew": grant.renew, "lifetime": grant.lifetime}
    terms: dict[str, Any] = table.pop("terms", {})
    return terms | table
