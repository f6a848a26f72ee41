"""Ranges of versions, in the standard's spelling or in Poetry's."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from attest.base.documents import shown
from attest.errors import BadInput

_TERM = re.compile(r"(\^|~(?!=)|[<>=!~]*)\s*([^\s,<>=^~!][^\s,<>=^~]*)")


def poetry_ranges(text: str, origin: object) -> list[SpecifierSet]:
    """Return the standard ranges of which Poetry's `text` allows any."""
    try:
        return [
            SpecifierSet(",".join(_standard(*term) for term in _TERM.findall(each)))
            for each in re.split(r"\|\|?", text)
        ]
    except InvalidSpecifier:
        raise BadInput(
            f"{shown(text)} in {origin} is not a range of versions.", "Correct it."
        ) from None


def _standard(operator: str, version: str) -> str:
    if version == "*":
        return ""
    if operator not in ("^", "~"):
        return ("==" if operator in ("", "=") else operator) + version
    # `~` holds two numbers fixed, and `^` all up to the first that is not zero.
    numbers = re.sub(r"\.?[^\d.].*", "", version).split(".")
    nonzero = (count for count, number in enumerate(numbers, 1) if number != "0")
    fixed = 2 if operator == "~" else next(nonzero, len(numbers))
    return f">={version},=={'.'.join(numbers[:fixed])}.*"
