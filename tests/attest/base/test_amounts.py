"""One parser of durations serves documents and command lines."""

import pytest

from attest.base.documents import parse_duration
from attest.errors import BadInput


def test_a_unit_may_be_left_out_only_on_request():
    read = [parse_duration(typed, unit_optional=True) for typed in ["90", " 0.5 ", "1h30m", 7]]
    assert read == [90, 0.5, 5400, 7]
    for options in ({}, {"allow_zero": True}):
        with pytest.raises(BadInput, match="not a duration"):
            parse_duration("90", **options)


@pytest.mark.parametrize("typed", ["0", "0.0", "0s", " 0.0 d", 0])
def test_zero_is_a_duration_only_on_request(typed):
    assert parse_duration(typed, allow_zero=True) == 0
    with pytest.raises(BadInput, match="out of range"):
        parse_duration(typed, unit_optional=True)


@pytest.mark.parametrize("typed", ["-1", "nan", "inf", "3651d"])
def test_no_option_lifts_the_range(typed):
    with pytest.raises(BadInput, match="out of range"):
        parse_duration(typed, unit_optional=True, allow_zero=True)
