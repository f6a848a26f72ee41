"""All SQL lies in attest.broker.store."""

import ast
import re

from tests.support import REPOSITORY

STORE = REPOSITORY / "attest" / "broker" / "store"
STATEMENT = re.compile(
    r"\s*(SELECT|INSERT INTO|UPDATE|DELETE FROM|(CREATE|ALTER|DROP) (\w+ )?(TABLE|INDEX)|PRAGMA"
    r"|SAVEPOINT|ROLLBACK|COMMIT|VACUUM|BEGIN(?! [A-Z ]*(CERTIFICATE|KEY)))\b"
)


def sql_in(path):
    """Strings that begin as a statement does, and calls that would pass one to a transaction."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if STATEMENT.match(node.value):
                yield node.lineno
        elif isinstance(node, ast.Attribute) and ast.unparse(node) in (
            "db.run",
            "db.one",
            "db.all",
            "db.value",
            "db.put",
        ):
            yield node.lineno


def test_no_sql_lies_outside_the_store():
    sources = [p for top in ("attest", "enclave", "sim") for p in (REPOSITORY / top).rglob("*.py")]
    found = [(path, line) for path in sources for line in sql_in(path)]
    assert [place for place in found if not place[0].is_relative_to(STORE)] == []
    assert len(found) > 100  # the search does recognise the store's own
