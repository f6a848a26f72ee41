"""TOML files that people type: read as editors save them, with every mistake reported at once.

A format is declared once, as nested shapes, which both read a file and give its JSON Schema:

    SHAPE = Table({"name": Key(text(), "What it is called.", required=True),
                   "wait": Key(DURATION, "How long to wait.", default=60.0)})

    top = Place(path)
    values = SHAPE.read(load_toml(path, limit, "the policy"), top)
    ...                     # checks that span keys call (top / "name").fault(cause, remedy)
    top.raise_faults()

A faulty value reads as None, so that those further checks can still run on the rest.
"""

from attest.base.documents.amounts import DURATION, SIZE, parse_duration, parse_size
from attest.base.documents.faults import MAX_FAULTS_SHOWN, Place, did_you_mean, shown
from attest.base.documents.shapes import (
    BOOLEAN,
    Key,
    ListOf,
    MapOf,
    Scalar,
    Shape,
    Table,
    choice,
    number,
    text,
)
from attest.base.documents.syntax import bounded_loads, load_toml, parse_toml

__all__ = [
    "BOOLEAN",
    "DURATION",
    "MAX_FAULTS_SHOWN",
    "SIZE",
    "Key",
    "ListOf",
    "MapOf",
    "Place",
    "Scalar",
    "Shape",
    "Table",
    "bounded_loads",
    "choice",
    "did_you_mean",
    "load_toml",
    "number",
    "parse_duration",
    "parse_size",
    "parse_toml",
    "shown",
    "text",
]
