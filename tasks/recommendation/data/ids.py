"""Checking that the columns taken for the users and the items hold ids."""

import re
from collections.abc import Iterator

from raytrain.data.kinds import SAMPLE, is_identifier, kind_of
from raytrain.data.table import Batch
from raytrain.data.values import as_text, cells_of
from raytrain.errors import UsageError, quote

from ..config import InteractionData
from .histories import several_numbers
from .schema import HINT, NAMES, Roles, label, plain_name

_FORMS = {
    "fractions": re.compile(r"-?\d*[.,]\d*[1-9]\d*"),
    "sentences": re.compile(r"(\S+\s+){15}.*", re.S),
}
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")


def _holds(cells: list[str], role: str, training: bool) -> str | None:
    """Say what the cells are, if they are unlike ids. An item may be a page or a picture."""
    kind = kind_of(cells)
    if kind in ("bytes", "lists", "objects", "markup", "dates"):
        return kind
    if kind in ("URLs", "file paths") and role == "user":
        return kind
    for name, form in _FORMS.items():
        if 4 * sum(bool(form.fullmatch(cell)) for cell in cells) > len(cells):
            return name
    counts = role == "user" and training and kind == "numbers" and is_identifier(role, cells)
    return "the numbers of the rows" if counts else None


def check_ids(batch: Batch, roles: Roles, data: InteractionData, training: bool) -> Iterator[str]:
    """Yield warnings. A setting settles a column, and one that only its place chose is refused."""
    for role, column in roles.items():
        cells = list(filter(None, map(as_text, cells_of(batch.columns[column][:SAMPLE]))))
        where = f"{batch.path}: {label(batch, column)} is taken for the {role}"
        if rounded := next(filter(_ROUNDED.fullmatch, cells), None):
            yield (
                f"{where}, and has ids like {quote(rounded)}, which a spreadsheet has rounded. "
                "Different ids may have become one: export the column as text."
            )
        if getattr(data, role) is not None:
            continue
        name = plain_name(batch.names[column]) if batch.names else ""
        remedy = f"Name the {role}s' column with data.{role}, even if it is this one."
        if several := several_numbers(cells):
            hint = f" {HINT}" * (role == "item")
            raise UsageError(
                f"{where}, and holds several ids, as in {quote(several)}. {remedy}{hint}"
            )
        named = any(name in tier for tier in NAMES[role])
        if holds := _holds(cells, role, training and not named and len(batch.columns) > 2):
            problem = f"{where}, and holds {holds}, as in {quote(cells[0])}. {remedy}"
            if not named:
                raise UsageError(problem + f" {HINT}" * (holds == "lists"))
            yield problem
