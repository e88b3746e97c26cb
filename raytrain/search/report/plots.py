"""Plots of a search, and of the curves of compared runs."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from raytrain.search.ranking import Point, spread
from raytrain.search.record import Spec
from raytrain.search.report.tables import one_line
from raytrain.search.space import shown

Curves = Mapping[str, Sequence[Mapping[int, float]]]
"""By label, one curve for each seed: values by step."""
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $ is a dollar
    "text.usetex": False,
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.3},
}


@contextmanager
def _panels(count: int, across: int, file: io.BytesIO, kind: str = "png") -> Iterator[list[Any]]:
    import matplotlib
    from matplotlib.figure import Figure

    across = min(count, across)
    down = math.ceil(count / across)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # letters that a font lacks
        figure = Figure((1.5 + 4.5 * across, 3.8 * down), layout="constrained")
        yield [figure.add_subplot(down, across, number + 1) for number in range(count)]
        figure.savefig(file, format=kind, dpi=110, bbox_inches="tight")


def _scatter(axes: Any, points: Sequence[Point], places: Sequence[float]) -> None:
    for finished, label, face in ((True, "finished", "C0"), (False, "stopped early", "none")):
        dots = [
            (place, point.score[0])
            for place, point in zip(places, points, strict=True)
            if point.score and (point.status == "finished") == finished
        ]
        if dots:
            axes.scatter(*zip(*dots, strict=True), facecolors=face, edgecolors="C0", label=label)


def _logarithmic(axes: Any, ratio: float) -> None:
    from matplotlib.ticker import LogLocator

    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if ratio > 100 else (1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def progress(spec: Spec, points: Sequence[Point]) -> bytes:
    scored = [(point.number, point.score[0]) for point in points if point.score]
    best = itertools.accumulate((x for _, x in scored), lambda *both: min(both, key=spec.cost))
    with _panels(1, 1, file := io.BytesIO()) as [axes]:
        _scatter(axes, points, [point.number for point in points])
        axes.step([n for n, _ in scored], list(best), where="post", color="C1", label="best so far")
        axes.set(xlabel="point", ylabel=spec.objective)
        axes.locator_params("x", integer=True)
        axes.legend()
    return file.getvalue()


def settings(spec: Spec, ranked: Sequence[Point]) -> bytes:
    with _panels(len(spec.space), 3, file := io.BytesIO()) as panels:
        for axes, (key, dimension) in zip(panels, spec.space.items(), strict=True):
            places = [point.rows[0].params[key] for point in ranked]
            if dimension.listed:
                places = list(map(dimension.values.index, places))
                names = [one_line(shown(value))[-24:] for value in dimension.values]
                axes.set_xticks(range(len(names)), names, rotation=30 if len(names) > 4 else 0)
                axes.set_xlim(-0.5, len(names) - 0.5)
            elif dimension.kind == "loguniform":
                _logarithmic(axes, dimension.values[1] / dimension.values[0])
            _scatter(axes, ranked, places)
            if score := ranked[0].score:
                axes.scatter(places[0], score[0], s=180, c="C1", marker="*", label="best")
            axes.set(xlabel=key, ylabel=spec.objective)
        panels[0].legend()
    return file.getvalue()


def curves(by_metric: Mapping[str, Curves], kind: str) -> bytes:
    """Draw each label's mean, with one deviation around it, at the steps that all seeds have."""
    labels = list(dict.fromkeys(label for each in by_metric.values() for label in each))
    with _panels(len(by_metric), 2, file := io.BytesIO(), kind) as panels:
        lines = {}
        for axes, (metric, labelled) in zip(panels, by_metric.items(), strict=True):
            for label, seeds in labelled.items():
                steps = sorted(set.intersection(*map(set, seeds)))
                means = [spread([seed[step] for seed in seeds]) for step in steps]
                number = labels.index(label)
                colour, dashes = f"C{number % 10}", ("-", "--", ":", "-.")[number // 10 % 4]
                dots = "." if len(steps) < 30 else ""
                [lines[label]] = axes.plot(
                    steps, [m for m, _ in means], dots + dashes, color=colour
                )
                edges = ([mean + side * (std or 0) for mean, std in means] for side in (-1, 1))
                axes.fill_between(steps, *edges, color=colour, alpha=0.2, linewidth=0)
            axes.set(xlabel="step", ylabel=metric)
            axes.locator_params("x", integer=True, min_n_ticks=1)
        names = [one_line(label)[:120] for label in lines]
        panels[0].figure.legend(lines.values(), names, loc="upper center", bbox_to_anchor=(0.5, 0))
    return file.getvalue()
