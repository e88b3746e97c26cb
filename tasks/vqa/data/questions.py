"""Reading a table's row as a question."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.data.kinds import embedded, literal
from raytrain.data.loaded import Table
from raytrain.data.table import Row
from raytrain.data.values import ABSENT, as_text
from raytrain.errors import UsageError, quote

from .cells import answers_in, choices_in, times_in
from .clips import Media, Whole, cut
from .columns import CHOICE_COLUMNS, Columns
from .media import Span
from .vocabulary import plain

MAX_CHOICES = 100


@dataclass(frozen=True)
class Question:
    place: str
    """The file and line, for messages."""
    media: str
    file: Media | None
    text: str
    answer: str
    """In plain form, and the commonest of several. Once resolved, the right choice's text."""
    choices: tuple[str, ...]
    kind: str
    flaw: str | None = None
    """Why the row cannot be used."""
    written: tuple[str, ...] = ()
    """The choices before they were made plain."""
    answers: tuple[str, ...] = ()
    """All that were given, if there are several."""
    marks: tuple[str, ...] = ()
    """The choices' own ids, if they have any."""


Splits = Mapping[str, Sequence[Question]]


def no_choices(path: Path) -> UsageError:
    return UsageError(f"This model picks among choices, and {path} has no {CHOICE_COLUMNS}.")


def _choices(row: Row, columns: Columns) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a row's choices as they are written, without the empty ones at the end, and ids."""
    if columns.listed:
        written, marks = choices_in(row.cells.get(columns.listed))
    else:
        written, marks = [as_text(row.cells.get(name)) for name in columns.choices], []
    if marks and not any(written):
        raise UsageError(f"the choices have no text: {quote(row.cells[columns.listed])}")
    while written and not plain(written[-1]):
        written.pop()
    if len(written) > MAX_CHOICES:
        raise UsageError(f"{len(written):,} choices are over the limit of {MAX_CHOICES}")
    return tuple(written), tuple(map(plain, marks))


def media_name(row: Row, columns: Columns) -> str:
    for column in columns.media:
        cell = literal(row.cells.get(column))
        cells = cell if isinstance(cell, list) else [cell]
        if len(cells) > 1:
            raise UsageError(f"the {column} lists {len(cells):,} files, and a question takes one")
        if cells and (name := as_text(embedded(cells[0]))):
            return name
    raise UsageError(f"the {columns.media[0]} is empty")


def _span(row: Row, columns: Columns, rate: float | None) -> Span | None:
    """A time that is absent or negative leaves that side open."""
    found: list[float | None] = []
    for side, column in enumerate(columns.times):
        cell, both = row.cells.get(column), columns.times[0] == columns.times[1]
        if as_text(cell).lower() in (*ABSENT, "[]", "inf", "nan-nan"):
            found.append(None)
        elif len(times := times_in(cell, columns.mark)) != 1 + both:
            raise UsageError(f"the {column} is {quote(cell)}, not a time")
        else:
            found.append(time if (time := times[side * both]) >= 0 else None)
    return Span.of(found[0], found[1], columns.unit, rate)


def read_question(
    row: Row,
    table: Table,
    columns: Columns,
    find: Callable[[str], tuple[str, Whole | None]],
    frame_rate: float | None = None,
) -> Question:
    """`find` turns a media cell into a name to show and the file, if there is one."""
    cells, place = row.cells, f"{table.path.name}, {row.place}"
    text, kind = as_text(cells.get(columns.question)), as_text(cells.get(columns.kind))
    given = answers_in(cells.get(columns.answer), columns.separator, columns.lists)
    try:
        if row.fault:
            raise UsageError(row.fault)
        name, (written, marks) = media_name(row, columns), _choices(row, columns)
        span = _span(row, columns, frame_rate) if any(columns.times) else None
        if given is None:
            raise UsageError(f"expected answers, and found {quote(cells[columns.answer])}")
        if not text or (columns.answer and not given):
            raise UsageError(f"the {columns.answer if text else columns.question} is empty")
    except UsageError as error:
        return Question(place, "", None, text, "", (), kind, str(error))
    (media, file), answers = find(name), tuple(map(plain, given))
    several = answers if len(answers) > 1 else ()
    answer = Counter(several).most_common(1)[0][0] if several else "".join(answers)
    choices, part = tuple(map(plain, written)), file and cut(file, span)
    return Question(place, media, part, text, answer, choices, kind, None, written, several, marks)
