"""test-terms.npz: the sums that a run's test scores are made of, for each unit of the test."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from raytrain.runs.run import RunDir
from raytrain.task import Formula, ScoreTerms

if TYPE_CHECKING:  # only a test's end needs it, and a start should not wait
    from scipy import sparse

FILE = "test-terms.npz"
MAX_ROWS = 10_000
"""More units take turns in this many rows. Sums of independent units resample as the units do."""
ARRAYS = ("data", "indices", "indptr")
TIE = 1e-9
Floats = NDArray[np.float64]


def _mean(sums: Floats) -> Floats:
    """The mean of the ratios of each pair of columns, over the pairs that count anything."""
    totals, counts = sums[:, ::2], sums[:, 1::2]
    known = counts > TIE
    with np.errstate(invalid="ignore"):
        return np.asarray((totals / np.where(known, counts, np.inf)).sum(1) / known.sum(1))


def _sacrebleu(sums: Floats, formula: Formula) -> Floats:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    metric = BLEU() if formula == "bleu" else CHRF(word_order=2 * (formula == "chrf++"))
    width = {"bleu": 10, "chrf": 18, "chrf++": 24}[formula]
    rows: list[Any] = sums.round(6).reshape(-1, width).tolist()
    scores = [metric._compute_score_from_stats(row).score for row in rows]
    return np.asarray(np.reshape(scores, (len(sums), -1)).mean(1))


def scores_of(sums: Floats, formula: Formula) -> Floats:
    """Return the score of each row of sums."""
    if formula in ("bleu", "chrf", "chrf++"):
        return _sacrebleu(sums, formula)
    mean = _mean(sums)
    if formula == "root":
        return np.sqrt(mean)
    return np.exp(np.minimum(mean, 700)) if formula == "exp" else mean


def score_of(rows: Any, formula: Formula) -> float:
    return float(scores_of(np.asarray(rows.sum(0), float).reshape(1, -1), formula)[0])


def adds_up(rows: Any, formula: Formula, score: float, share: float = 1e-5) -> bool:
    return math.isclose(score_of(rows, formula), score, rel_tol=share, abs_tol=TIE)


@dataclass(frozen=True)
class UnitTerms:
    unit: str
    units: int
    digest: str | None
    sums: Mapping[str, tuple[Formula, sparse.csr_array]]
    """By score. Each has a row for each unit, or `MAX_ROWS`."""

    @classmethod
    def of(cls, given: ScoreTerms) -> Self:
        from scipy import sparse

        rows = next(iter(given.terms.values())).rows.shape[0]
        ids = np.arange(rows) if given.units is None else np.asarray(given.units)
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        places = firsts.argsort().argsort()[inverse]  # by first appearance, whatever the ids are
        adding = sparse.csr_array((np.ones(rows), (places % MAX_ROWS, np.arange(rows))))
        sums = {
            name: (each.formula, adding @ sparse.csr_array(each.rows, dtype=np.float64))
            for name, each in given.terms.items()
        }
        return cls(given.unit, len(firsts), given.digest, sums)

    def to_bytes(self) -> bytes:
        scores = {name: (formula, rows.shape) for name, (formula, rows) in self.sums.items()}
        head = {"unit": self.unit, "units": self.units, "digest": self.digest, "scores": scores}
        arrays = {
            f"{number}.{part}": getattr(rows, part)
            for number, (_, rows) in enumerate(self.sums.values())
            for part in ARRAYS
        }
        np.savez_compressed(file := io.BytesIO(), head=json.dumps(head), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        from scipy import sparse

        arrays, sums = np.load(io.BytesIO(data)), {}
        head = json.loads(str(arrays["head"]))
        for number, (name, (formula, shape)) in enumerate(head["scores"].items()):
            rows = sparse.csr_array(tuple(arrays[f"{number}.{p}"] for p in ARRAYS), tuple(shape))
            rows.check_format()
            sums[name] = formula, rows
        return cls(head["unit"], head["units"], head["digest"], sums)


def stored(run: RunDir) -> UnitTerms | None:
    """Return None if the run has none that can be read. They can always be made again."""
    try:
        return UnitTerms.from_bytes(run.folder.read(FILE)) if run.folder.exists(FILE) else None
    except (BadZipFile, EOFError, KeyError, ValueError):
        return None
