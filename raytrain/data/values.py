"""Turning cells into text, numbers and times, as people and spreadsheets write them."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.errors import UsageError, quote

Mark = Literal["point", "comma"]
Floats = NDArray[np.float64]
Place = Callable[[int], str]
"""Names a row by its index, for messages."""
LARGEST = 1e30
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0\x1a\u200b\ufeff"
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
"""What programs and people write for an absent value, in lower case."""
ABSENT = (*MISSING, "nat")
_PLAIN = str.maketrans("＋，－．−\u00a0\u202f\u2009’", "+,-.-   '")  # noqa: RUF001
_NUMBER = (
    r"'?(?P<open>\()?[$€£ ]*(?P<sign>[+-])?[$€£ ]*"
    r"(?P<digits>((?!0)\d{1,3}([G ']\d{3})+|\d+)(M\d*)?|M\d+)(?P<power>[eE][+-]?\d+)?"
    r"[$€£ ]*(?P<percent>%)?(?(open)\)|(?P<minus>-)?)[$€£ ]*"
)
"""M stands for the decimal mark, and G for the sign between groups of digits."""
_FORMS = {
    "point": (re.compile(_NUMBER.replace("M", "[.]").replace("G", ",")), "."),
    "comma": (re.compile(_NUMBER.replace("M", ",").replace("G", ".")), ","),
}
_YEAR_LAST = r"^(?P<first>\d\d?)[-/.] ?(?P<second>\d\d?)[-/.] ?(?P<year>\d{4}|\d\d)\b"
_DATE = rf"\d{{4}}\D+\d|\d\D+\d{{4}}|\d{{8}}|\d[-/ ][A-Za-z]{{3,}}[-/ ]\d\d|{_YEAR_LAST}"


def cells_of(column: Any) -> list[Any]:
    """Return an Arrow column's values as Python's."""
    cells: list[Any] = column.to_pylist()
    return [cell and json.loads(cell) for cell in cells] if column.type == pa.json_() else cells


def storable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no file can hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_text(value: Any) -> str:
    """Return a name, an id or a label as trimmed text, the same from every format."""
    if isinstance(value, float) and (math.isnan(value) or value.is_integer()):
        value = None if math.isnan(value) else int(value)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if value is None else storable(text).strip(BLANKS)


def as_texts(column: Any) -> Any:
    """`as_text` for an Arrow column. A JSON list or object becomes its JSON text."""
    if pa.types.is_floating(column.type) or column.type == pa.json_():
        spelled = (json.dumps(c) if isinstance(c, list | dict) else c for c in cells_of(column))
        texts = pa.array(map(as_text, spelled), pa.string())
        return pa.chunked_array([texts]) if isinstance(column, pa.ChunkedArray) else texts
    return pc.utf8_trim(column.cast(pa.string()), BLANKS).fill_null("")


def present(column: Any) -> Any:
    """Return a column as text, with null for what is `ABSENT`."""
    text = as_texts(column)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(ABSENT)), None, text)


def parse(text: str, mark: Mark) -> float | None:
    """Return None for what is not a number. Brackets are an accountant's minus."""
    form, point = _FORMS[mark]
    if not (match := form.fullmatch(text.translate(_PLAIN))):
        return {"true": 1.0, "false": 0.0}.get(text.lower())
    if len(signs := list(filter(None, match.group("open", "sign", "minus")))) > 1:
        return None
    digits = re.sub(rf"[^\d{point}]", "", match["digits"]).replace(",", ".")
    number = float(digits + (match["power"] or "")) / (100 if match["percent"] else 1)
    return -number if signs and signs != ["+"] else number


def plain_numbers(cells: list[Any]) -> NDArray[np.float32] | None:
    """Read a whole row at once, if it is all as a program writes numbers."""
    try:
        row = np.array(cells, np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    return row.astype(np.float32) if row.ndim == 1 and abs(row).max() <= LARGEST else None


def is_number(text: str) -> bool:
    return parse(text, "point") is not None or parse(text, "comma") is not None


def decimal_mark(cells: Iterable[tuple[str, Any]], usual: Mark | None = None) -> Mark | None:
    """Tell the mark from the first cell that only one of them can read, given with its place.

    Without such a cell it is `usual`. None means that nothing speaks against a point.
    """
    doubt = None
    for place, text in cells:
        if isinstance(text, str) and ("," in text or "." in text):
            point, comma = parse(text.strip(), "point"), parse(text.strip(), "comma")
            if (point is None) != (comma is None):
                return "comma" if point is None else "point"
            if point != comma and "," in text:
                doubt = doubt or f"{place}: {quote(text)} could be {point:g} or {comma:g}"
    if doubt and not usual:
        raise UsageError(f"{doubt}. Set data.decimal=point or data.decimal=comma.")
    return usual


def _floats(column: Any) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def numbers(column: Any, place: Place, mark: Mark | None = None) -> Floats:
    """Return a column's numbers, and NaN for all else. Each spelling is parsed once."""
    if mark != "comma" or column.type != pa.string():
        with suppress(pa.ArrowException):
            return _floats(column)
    text = as_texts(column)
    spellings = pc.unique(text)
    index, written = pc.index_in(text, spellings).to_numpy(), spellings.to_pylist()
    firsts = np.unique(index, return_index=True)[1].tolist()
    mark = mark or decimal_mark(zip(map(place, firsts), written, strict=True)) or "point"
    marks: tuple[Mark, ...] = (mark, "point", "comma")  # the mark settles only what both can read
    found = ({"yes": "1", "no": "0"}.get(each.lower(), each) for each in written)
    parsed = [next((n for m in marks if (n := parse(t, m)) is not None), np.nan) for t in found]
    return np.asarray(np.array(parsed, np.float64)[index])


def unreadable(column: Any, values: Floats) -> NDArray[np.bool_]:
    """Mark the cells that hold something, and gave none of the `values`, or too large a one."""
    if (flags := np.isnan(values)).any():
        flags[flags] = present(column.filter(flags)).is_valid().to_numpy(zero_copy_only=False)
    return flags | (values > LARGEST) | (values < -LARGEST)


def looks_like_dates(column: Any, share: float = 0) -> bool:
    """Whether few of the first cells are numbers, and more than a `share` of them have a day."""
    if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        return bool(pa.types.is_temporal(column.type))
    cells = present(column[:1000]).drop_null().to_pylist()
    dates = sum(bool(re.search(_DATE, cell)) for cell in cells)
    return 2 * sum(map(is_number, cells)) < len(cells) and dates > share * len(cells)


def _day_first(text: Any, place: Place) -> bool:
    """Tell the order of dates like 31/01/2024 from the whole column."""
    import pandas as pd

    parts = pc.extract_regex(text, _YEAR_LAST)
    row = pc.index(parts.is_valid(), True).as_py()
    first, second, year = (each.cast(pa.int32()) for each in parts.drop_null().flatten())
    orders = pc.max(first).as_py() > 12, pc.max(second).as_py() > 12
    doubt = "the day or the month first." if orders[0] == orders[1] else ""
    if pc.max(year).as_py() < 100:
        reverse = {"year": pc.add(first, 2000), "month": second, "day": year}
        if pd.to_datetime(pa.table(reverse).to_pandas(), errors="coerce").notna().all():
            doubt = "the year first or last. If it is first, write the years with four digits."
    if doubt:
        raise UsageError(
            f"{place(row)}: the dates do not show whether {quote(text[row].as_py())} has {doubt} "
            "Set data.day_first=true or data.day_first=false."
        )
    return bool(orders[0])


def dates(text: Any) -> Floats:
    """Return seconds since 1970, and NaN for what is no date. Each spelling is parsed once."""
    import pandas as pd

    # Without a day of its own, "10:30" or "now" would take the day of the run.
    distinct = pc.unique(text.filter(pc.match_substring_regex(text, _DATE)))
    seconds, written = np.full(len(distinct) + 1, np.nan), pd.Series(distinct.to_pylist())
    for form in ("ISO8601", None, "mixed"):  # the last is a hundred times as slow
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(written, format=form, utc=True, errors="coerce").dropna()
        seconds[parsed.index] = parsed.to_numpy("datetime64[us]").astype(np.int64) / 1e6
        written = written.drop(parsed.index)
    return np.asarray(seconds[pc.index_in(text, distinct).fill_null(len(distinct)).to_numpy()])


def times(column: Any, place: Place, mark: Mark | None, day_first: bool | None) -> Floats:
    """Return numbers as they are, and dates as seconds since 1970. All else is NaN."""
    if not looks_like_dates(column):
        return numbers(column, place, mark)
    column = column if pa.types.is_temporal(column.type) else present(column)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowException):
            return _floats(column.cast(pa.timestamp("us", zone), safe=False).cast("int64")) / 1e6
    if pc.any(pc.match_substring_regex(text := present(column), _YEAR_LAST)).as_py():
        day_first = _day_first(text, place) if day_first is None else day_first
        text = pc.replace_substring_regex(
            text, _YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2"
        )
        for short, century in ((r"^([0-6]\d-\d)", r"20\1"), (r"^([7-9]\d-\d)", r"19\1")):
            text = pc.replace_substring_regex(text, short, century)
    return dates(text)
