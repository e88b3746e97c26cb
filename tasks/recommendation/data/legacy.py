"""Release 0.1.0's `values` module, on today's reader. Only `raytrain.moved` leads here."""

from raytrain.data import values
from raytrain.data.table import Batch

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
GROUPED = r"^[+-]?\d{1,3}((,\d{3}){2,}|(,\d{3})+\.\d*|([ '’\x{a0}\x{202f}]\d{3})+([.,]\d*)?)$"
DOT_GROUPED = r"^[+-]?\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d*)$"
THOUSANDS_OR_DECIMALS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
YEAR_LAST = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d{2})\b"
SHORT_YEAR_FIRST = r"^(?P<year>\d\d)[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d)\b"
HAS_A_DAY = r"\d{4}\D+\d|\d\D+\d{4}|\d{8}|\d[-/ ][A-Za-z]{3,}[-/ ]\d\d"


def numbers(sheet: Batch, column: int, role: str) -> values.Floats:
    return values.numbers(sheet.columns[column], lambda row: f"{sheet.place(row)}, the {role}")


def times(sheet: Batch, column: int, day_first: bool | None) -> values.Floats:
    return values.times(sheet.columns[column], sheet.place, None, day_first)
