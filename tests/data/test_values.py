"""Numbers as people write them, and what only looks like one."""

import math

import pyarrow as pa
import pytest

from raytrain.data.values import numbers, parse, times
from raytrain.errors import UsageError

NUMBERS = {
    "(5%)": -0.05,
    "5 %": 0.05,
    "($1,200.50)": -1200.5,
    "-€3": -3,
    "3-": -3,
    "−1.5e3": -1500,
    "1 234\u202f567.5": 1234567.5,
    "1’234": 1234,
    "\uff13．\uff15": 3.5,  # noqa: RUF001
    "'007": 7,
    ".5": 0.5,
    "TRUE": 1,
}


@pytest.mark.parametrize("text", NUMBERS)
def test_a_number(text):
    assert parse(text, "point") == NUMBERS[text]


@pytest.mark.parametrize(
    "text", ["4 5 6", "12 34", "1$2", "5%5", "(-5)", "(5", "5'11", "5²", "-", ""]
)
def test_what_is_not_one_number(text):
    assert (parse(text, "point"), parse(text, "comma")) == (None, None)


def test_a_column_takes_its_mark_from_any_cell_or_asks_for_it():
    *found, other = numbers(pa.array(["1.200", "1,200", "2,5", "4 5 6"]), "row {}".format)
    assert found == [1200, 1.2, 2.5] and math.isnan(other)
    with pytest.raises(UsageError, match=r"row 1: '1,200' could be 1200 or 1\.2.*data\.decimal"):
        numbers(pa.array(["7", "1,200"]), "row {}".format)
    assert numbers(pa.array(["1.200"]), str, "comma").tolist() == [1200]


def test_a_date_far_from_the_others_takes_none_with_it():
    column = pa.chunked_array([["2 Jan 1970", "1 000000", "1970-01-01T01:00:00+01:00"]])
    assert times(column, str, None, None)[[0, 2]].tolist() == [86400, 0]
