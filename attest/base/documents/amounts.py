"""Sizes and durations, as people write them."""

import re
from contextlib import suppress

from attest.base.documents.faults import shown
from attest.base.documents.shapes import Scalar, Schema
from attest.errors import BadInput

# JSON Schema's patterns have no flag for ignoring case, so these spell both cases out.
_AMOUNT = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_SIZE = rf"\s*({_AMOUNT})\s*(?:([KkMmGgTt])[Ii]?)?[Bb]?\s*"
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_TIME_UNIT = re.sub(
    "[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", "|".join(sorted(_SECONDS)[::-1])
)
_DURATION_PART = rf"({_AMOUNT})\s*({_TIME_UNIT})\s*"
_DURATION = rf"\s*(?:{_DURATION_PART})+"
_MAX_AMOUNT = 64  # characters
MAX_SIZE = 1 << 50
MAX_DURATION = 3650 * 86400


def parse_size(value: str | int) -> int:
    """Bytes. As in Docker, every spelling of a unit is a power of 1024."""
    if isinstance(value, int):
        size = value
    elif len(value) <= _MAX_AMOUNT and (match := re.fullmatch(_SIZE, value)):
        size = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    else:
        raise BadInput(f"{shown(value)} is not a size.", 'Write it like "512MiB" or "1.5GiB".')
    if not 0 < size <= MAX_SIZE:
        raise BadInput(f"{shown(value)} is out of range.", "Use more than 0, up to 1024TiB.")
    return size


def parse_duration(
    value: str | float, *, unit_optional: bool = False, allow_zero: bool = False
) -> float:
    """Seconds, from a number of them or from text such as "90s", "10 min" or "1h30m".

    With `unit_optional`, the text "90" means seconds too, as it must on a command line.
    """
    seconds = value
    if isinstance(value, str):
        with suppress(ValueError):
            if unit_optional or (allow_zero and float(value) == 0):
                seconds = float(value)
    if isinstance(seconds, str):
        if len(seconds) > _MAX_AMOUNT or not re.fullmatch(_DURATION, seconds):
            raise BadInput(
                f"{shown(value)} is not a duration.", 'Write it like "90s", "10m" or "1h30m".'
            )
        parts = re.findall(_DURATION_PART, seconds)
        seconds = sum(float(amount) * _SECONDS[unit.lower()] for amount, unit in parts)
    if not (0 < seconds <= MAX_DURATION or (allow_zero and seconds == 0)):
        least = "0 or more" if allow_zero else "more than 0"
        raise BadInput(f"{shown(value)} is out of range.", f"Use {least}, up to 3650d.")
    return float(seconds)


def _amount_schema(kind: str, pattern: str, most: int) -> Schema:
    bounds = {"maxLength": _MAX_AMOUNT, "exclusiveMinimum": 0, "maximum": most}
    return {"type": ["string", kind], "pattern": f"^{pattern}$", **bounds}


SIZE = Scalar((str, int), parse_size, _amount_schema("integer", _SIZE, MAX_SIZE))
DURATION = Scalar(
    (str, int, float), parse_duration, _amount_schema("number", _DURATION, MAX_DURATION)
)
