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


class Score(NamedTuple):
    mean: float
    std: float | None
    best: bool = False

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
    """A column of scores becomes two, the means and the deviations, with all their digits."""
    scored = {n for row in rows for n, cell in enumerate(row) if isinstance(cell, Score)}
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    names = ([name, f"{name} std"] if n in scored else [name] for n, name in enumerate(header))
    writer.writerow(_inert(name) for both in names for name in both)
    for row in rows:
        cells: list[object] = []
        for n, cell in enumerate(row):
            cells += (
                cell[:2] if isinstance(cell, Score) else [_inert(cell), ""][: 1 + (n in scored)]
            )
        writer.writerow(cells)
    return file.getvalue()


def as_plain(header: Sequence[str], rows: Rows, digits: int) -> list[list[str]]:
    lines: Rows = [header, *rows]
    return [[c.text(digits) if isinstance(c, Score) else one_line(c) for c in row] for row in lines]


def as_markdown(header: Sequence[str], rows: Rows, digits: int) -> str:
    def text(cell: Cell) -> str:
        if isinstance(cell, Score):
            return f"**{cell.text(digits)}**" if cell.best else cell.text(digits)
        # Within a word, an underscore means nothing to Markdown.
        special = r"[\\`*\[\]<>|&$~!#@:]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", one_line(cell))

    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(header: Sequence[str], rows: Rows, digits: int) -> str:
    def text(cell: Cell) -> str:
        if isinstance(cell, Score):
            body = cell.text(digits, r" \pm ")
            return rf"$\mathbf{{{body}}}$" if cell.best else f"${body}$"
        return "".join(_LATEX.get(sign, sign) for sign in one_line(cell)).replace("--", "-{}-")

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in (header, *rows))
    scored = (any(isinstance(row[n], Score) for row in rows) for n in range(len(header)))
    start = rf"\begin{{tabular}}{{{''.join('r' if each else 'l' for each in scored)}}}"
    lines = [r"% Needs \usepackage{booktabs}", start, r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
