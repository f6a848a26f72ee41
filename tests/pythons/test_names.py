"""Versions remove names from the standard library, and builds leave some out."""

import ast
import importlib
import sys

from tests.support import REPOSITORY


def names_used(source):
    """Each (module, name) of the standard library that `source` imports or reads."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {
        alias.asname or alias.name: alias.name
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    for node in nodes:
        match node:
            case ast.ImportFrom(module=str(module), level=0):
                yield from ((module, alias.name) for alias in node.names)
            case ast.Attribute(ast.Name(name), attribute, ast.Load()) if name in modules:
                yield modules[name], attribute


def lacking(source):
    return {
        f"{module}.{name}"
        for module, name in names_used(source)
        if module.partition(".")[0] in sys.stdlib_module_names
        and not hasattr(importlib.__import__(module, fromlist=[name]), name)
    }


def test_this_python_has_every_name_that_the_product_takes_from_its_standard_library():
    sample = "import os as system\nfrom fcntl import F_NONE\nsystem.no_such, system.open"
    assert lacking(sample) == {"os.no_such", "fcntl.F_NONE"}
    files = [
        path for top in ("attest", "enclave", "sim") for path in (REPOSITORY / top).rglob("*.py")
    ]
    assert {(path.name, name) for path in files for name in lacking(path.read_text())} == set()
