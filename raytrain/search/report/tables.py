"""Tables as CSV, Markdown and LaTeX, with a user's text escaped."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from raytrain.data.formulas import inert

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"},
}


MARK = "†"
Interval = tuple[float, float]


class Gain(NamedTuple):
    """A score less its baseline's."""

    baseline: str
    difference: float
    interval: Interval
    p: float
    p_uncorrected: float
    significant: bool


class Uncertainty(NamedTuple):
    interval: Interval
    gain: Gain | None


class Score(NamedTuple):
    mean: float
    std: float | None
    best: bool = False
    interval: Interval | None = None
    significant: bool | None = None

    def bounds(self, digits: int) -> str:
        return " [{:.{n}f}, {:.{n}f}]".format(*self.interval, n=digits) if self.interval else ""

    def suffix(self, digits: int) -> str:
        return self.bounds(digits) + MARK * bool(self.significant)

    def fields(self) -> dict[str, object]:
        """For CSV, by what follows the column's name."""
        fields: dict[str, object] = {"": self.mean, " std": self.std}
        fields |= zip((" low", " high"), self.interval or (), strict=False)
        return fields | ({} if self.significant is None else {" significant": self.significant})

    def text(self, digits: int, between: str = " ± ") -> str:
        parts = (self.mean,) if self.std is None else (self.mean, self.std)
        return between.join(f"{each:.{digits}f}" for each in parts)


Cell = str | Score
Rows = Sequence[Sequence[Cell]]


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", " ", text)


def _inert(cell: object) -> object:
    return inert(one_line(cell)) if isinstance(cell, str) else cell


def as_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A column of scores becomes one for each of their fields, with all their digits."""
    fields = [
        [c.fields() if isinstance(c, Score) else {"": _inert(c)} for c in row] for row in rows
    ]
    ends = [max((row[n] for row in fields), key=len, default=[""]) for n in range(len(header))]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_inert(name + end) for n, name in enumerate(header) for end in ends[n])
    writer.writerows(
        [cell.get(end) for n, cell in enumerate(row) for end in ends[n]] for row in fields
    )
    return file.getvalue()


def as_plain(header: Sequence[str], rows: Rows, digits: int) -> list[list[str]]:
    lines: Rows = [header, *rows]
    return [
        [c.text(digits) + c.suffix(digits) if isinstance(c, Score) else one_line(c) for c in row]
        for row in lines
    ]


def as_markdown(header: Sequence[str], rows: Rows, digits: int) -> str:
    def text(cell: Cell) -> str:
        if isinstance(cell, Score):
            body = cell.text(digits)
            return (f"**{body}**" if cell.best else body) + cell.suffix(digits)
        # Within a word, an underscore means nothing to Markdown.
        special = r"[\\`*\[\]<>|&$~!#@:]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", one_line(cell))

    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(header: Sequence[str], rows: Rows, digits: int) -> str:
    def text(cell: Cell) -> str:
        if isinstance(cell, Score):
            body = cell.text(digits, r" \pm ")
            body = rf"\mathbf{{{body}}}" if cell.best else body
            bounds = cell.bounds(digits).replace(" [", r"\ [")
            return f"${body}{bounds}" + r"^\dagger" * bool(cell.significant) + "$"
        return "".join(_LATEX.get(sign, sign) for sign in one_line(cell)).replace("--", "-{}-")

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in (header, *rows))
    scored = (any(isinstance(row[n], Score) for row in rows) for n in range(len(header)))
    start = rf"\begin{{tabular}}{{{''.join('r' if each else 'l' for each in scored)}}}"
    lines = [r"% Needs \usepackage{booktabs}", start, r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
