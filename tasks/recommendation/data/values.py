"""Reading a column of ratings or times, however its numbers and dates are written.

Arrow does it for a whole column at once, where `raytrain.data.numbers` takes one cell at a time.
"""

import warnings
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data.columns import Sheet, as_texts
from raytrain.data.numbers import LARGEST
from raytrain.data.tables import MISSING
from raytrain.errors import quote

Floats = NDArray[np.float64]
ABSENT = (*MISSING, "nat")
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
GROUPED = r"^[+-]?\d{1,3}((,\d{3}){2,}|(,\d{3})+\.\d*|([ '’\x{a0}\x{202f}]\d{3})+([.,]\d*)?)$"
DOT_GROUPED = r"^[+-]?\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d*)$"
THOUSANDS_OR_DECIMALS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
YEAR_LAST = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d{2})\b"
SHORT_YEAR_FIRST = r"^(?P<year>\d\d)[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d)\b"
HAS_A_DAY = r"\d{4}\D+\d|\d\D+\d{4}|\d{8}|\d[-/ ][A-Za-z]{3,}[-/ ]\d\d"


def _present(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = as_texts(column)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(ABSENT)), None, text)


def _first(flags: pa.ChunkedArray) -> int | None:
    row: int = pc.index(flags, True).as_py()
    return row if row >= 0 else None


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def _respelled(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Take out the marks between thousands, and turn a decimal comma into a point."""
    text = pc.replace_substring_regex(text, "^'", "")  # a spreadsheet's mark of text
    for old, new in (("−", "-"), (r"(?i)^(true|yes)$", "1"), (r"(?i)^(false|no)$", "0")):
        text = pc.replace_substring_regex(text, old, new)
    for pattern, marks in ((GROUPED, r"(?:[ '’\x{a0}\x{202f}]|,(\d{3}))"), (DOT_GROUPED, r"\.()")):
        joined = pc.replace_substring_regex(text, marks, r"\1")
        text = pc.if_else(pc.match_substring_regex(text, pattern), joined, text)
    return pc.replace_substring_regex(text, r"^([+-]?\d*),(\d+([eE][+-]?\d+)?)$", r"\1.\2")


def looks_like_dates(column: pa.ChunkedArray) -> bool:
    if pa.types.is_temporal(column.type):
        return True
    text = _respelled(_present(column[:1000])).drop_null()
    numbers = pc.sum(pc.match_substring_regex(text, NUMBER)).as_py() or 0
    dates = pc.sum(pc.match_substring_regex(text, f"{HAS_A_DAY}|{YEAR_LAST}")).as_py() or 0
    return bool(2 * numbers < len(text) and dates)


def mostly_dates(column: pa.ChunkedArray) -> bool:
    """Stricter than `looks_like_dates`, for a column that nothing else marks as the time."""
    if not pa.types.is_string(column.type):
        return bool(pa.types.is_temporal(column.type))
    dates = pc.match_substring_regex(_present(column[:1000]), f"{HAS_A_DAY}|{YEAR_LAST}")
    return bool((pc.mean(dates).as_py() or 0) > 0.5) and looks_like_dates(column)


def unreadable(column: pa.ChunkedArray, values: Floats) -> NDArray[np.bool_]:
    """Mark the cells that hold something, and gave none of the `values`, or too large a one."""
    flags = np.isnan(values)
    if flags.any():
        flags[flags] = _present(column.filter(flags)).is_valid().to_numpy()
    return flags | (np.abs(values) > LARGEST)


def fault(column: pa.ChunkedArray, row: int, value: float, role: str) -> str:
    """Say why a row has no usable rating or time."""
    if not _present(column[row : row + 1])[0].is_valid:
        return f"no {role}, and this run needs one"
    kind = "date" if role == "time" and looks_like_dates(column) else "number"
    problem = f"is not a {kind}" if np.isnan(value) else "is too large"
    return f"the {role} {quote(column[row].as_py())} {problem}"


def numbers(sheet: Sheet, column: int, role: str) -> Floats:
    """Return a column's numbers. One that is absent or `unreadable` is NaN."""
    cells = sheet.columns[column]
    with suppress(pa.ArrowException):
        return _floats(cells)
    written = _present(cells)
    unclear = _first(pc.match_substring_regex(written, THOUSANDS_OR_DECIMALS))
    decimals = r"^[^,]*,(\d\d?|\d{4,})$|^0,"
    if unclear is not None and _first(pc.match_substring_regex(written, decimals)) is None:
        raise sheet.error(
            unclear,
            f"the {role} {quote(cells[unclear].as_py())} may have a decimal comma or a comma "
            f"between thousands. Fix it, name another column with data.{role}, or set "
            f"data.{role}=none.",
        )
    spellings = pc.unique(written)  # ratings have only a few
    text = _respelled(spellings)
    text = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None)
    return _floats(text.take(pc.index_in(written, spellings)))


def _may_be_year_first(text: pa.ChunkedArray) -> bool:
    """Tell whether every date that reads as dd-mm-yy or mm-dd-yy is also a date as yy-mm-dd."""
    dates = text.filter(pc.match_substring_regex(text, YEAR_LAST))
    fields = pc.extract_regex(pc.unique(pc.utf8_slice_codeunits(dates, 0, 12)), SHORT_YEAR_FIRST)
    if fields.null_count:
        return False
    try:
        for each in fields.to_pylist():
            date(2000 + int(each["year"]), int(each["month"]), int(each["day"]))
    except ValueError:
        return False
    return True


def _year_first(
    sheet: Sheet, column: int, text: pa.ChunkedArray, day_first: bool | None
) -> pa.ChunkedArray:
    """Rewrite dates like 31/01/2024, in the one order that the whole column allows."""
    if (row := _first(pc.match_substring_regex(text, YEAR_LAST))) is None:
        return text
    if day_first is None:
        if _may_be_year_first(text):
            raise sheet.error(
                row,
                f"the dates do not show whether {quote(sheet.columns[column][row].as_py())} has "
                "the year first or last. If it is first, write the years with four digits. If it "
                "is last, set data.day_first=true or data.day_first=false.",
            )
        above_12 = r"(1[3-9]|[23]\d)[-/.]"
        day_first, month_first = (
            _first(pc.match_substring_regex(text, pattern)) is not None
            for pattern in (f"^{above_12}", rf"^\d\d?[-/.] ?{above_12}")
        )
        if day_first == month_first:
            raise sheet.error(
                row,
                f"the dates do not show whether {quote(sheet.columns[column][row].as_py())} has "
                "the day or the month first. Set data.day_first=true or data.day_first=false.",
            )
    text = pc.replace_substring_regex(text, YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2")
    for short, century in ((r"^([0-6]\d-\d)", r"20\1"), (r"^([7-9]\d-\d)", r"19\1")):
        text = pc.replace_substring_regex(text, short, century)
    return text


def _free_dates(text: pa.ChunkedArray) -> Floats:
    """Return seconds, and NaN for what is no date. Each distinct text is parsed once."""
    import pandas as pd

    # Without a day of its own, "10:30" or "now" would take the day of the run.
    distinct = pc.unique(text.filter(pc.match_substring_regex(text, HAS_A_DAY)))
    seconds = np.full(len(distinct) + 1, np.nan)
    written = pd.Series(distinct.to_pylist(), dtype=object)
    for form in ("ISO8601", None, "mixed"):  # the last is a hundred times as slow
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(written, format=form, utc=True, errors="coerce").dropna()
        seconds[parsed.index] = (parsed - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        written = written.drop(parsed.index)
    return np.asarray(seconds[pc.index_in(text, distinct).fill_null(len(distinct)).to_numpy()])


def _seconds(column: pa.ChunkedArray, zone: str | None = None) -> Floats:
    return _floats(column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())) / 1e6


def times(sheet: Sheet, column: int, day_first: bool | None) -> Floats:
    """Return numbers as they are, and dates as seconds since 1970. All else is NaN."""
    cells = sheet.columns[column]
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return _seconds(cells)
    if not looks_like_dates(cells):
        return numbers(sheet, column, "time")
    text = _present(cells)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _seconds(text, zone)
    return _free_dates(_year_first(sheet, column, text, day_first))


def in_days(moments: Floats) -> Floats:
    """Convert Unix times, dates like 20240131 or a spreadsheet's 45322, as their size shows."""
    latest = moments.max()
    if moments.min() >= 20_000 and latest < 80_000:
        return moments.copy()
    if moments.min() >= 1900_00_00 and latest < 2200_00_00:
        distinct, inverse = np.unique(moments, return_inverse=True)
        seconds = _free_dates(pa.chunked_array([[f"{each:.0f}" for each in distinct]]))
        if not np.isnan(seconds).any():
            return seconds[inverse] / 86400
    per_second = next((unit for unit in (1, 1e3, 1e6) if latest / unit < 1e10), 1e9)
    return moments / per_second / 86400
