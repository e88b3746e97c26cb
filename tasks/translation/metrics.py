"""Corpus BLEU, chrF, chrF++ and TER from sacreBLEU, and perplexity, by direction and test set."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics.base import Metric
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.metrics.ter import TER

from raytrain.data.terms import mean_of
from raytrain.errors import UsageError
from raytrain.task import Formula, Terms

from .config import TranslationConfig
from .data.languages import code

TOKENIZERS = {"spaced": "13a", "han": "zh", "unspaced": "char"}
MECAB = {"ja-mecab": "ja", "ko-mecab": "ko"}
MODES: Mapping[str, Literal["min", "max"]] = {
    "bleu": "max",
    "chrf": "max",
    "perplexity": "min",
    "loss": "min",
}
FORMULAS: Mapping[str, Formula] = {"bleu": "bleu", "chrf": "chrf", "chrfpp": "chrf++"}
References = Sequence[str | Sequence[str]]
"""For each example, its reference or several."""


@dataclass(frozen=True)
class Direction:
    source: str
    target: str
    suffix: str
    """Ends its metrics' names. Empty, if it is the only direction."""
    bleu: BLEU
    chrf: CHRF
    of_test: Mapping[str, Metric] = field(default_factory=dict)
    """Further metrics, which would slow each validation."""

    def metrics(self, test: bool) -> dict[str, Metric]:
        return {"bleu": self.bleu, "chrf": self.chrf, **(self.of_test if test else {})}

    def score(self, hypotheses: list[str], references: References) -> dict[str, float]:
        given = hypotheses, streams(references)
        return {name: each.corpus_score(*given).score for name, each in self.metrics(False).items()}


def streams(references: References) -> list[list[str]]:
    """Return the first references, the second ones and so on, as sacreBLEU reads its files."""
    rows = ([each] if isinstance(each, str) else each for each in references)
    return list(map(list, zip_longest(*rows, fillvalue="")))


def slug(language: str) -> str:
    return re.sub(r"\W+", "_", language).lower()


def _bleu(tokenizer: str, lowercase: bool) -> BLEU:
    try:
        # `force` silences advice about text that looks tokenized, which would come at every score.
        return BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
    except RuntimeError:
        raise UsageError(
            f"score.tokenizer={tokenizer} needs MeCab and its dictionary: "
            f"pip install 'raytrain[{MECAB[tokenizer]}]'"
        ) from None


def directions(config: TranslationConfig, scripts: Sequence[str]) -> list[Direction]:
    """`scripts` are those of the source and the target language."""
    data, score = config.data, config.score
    names = data.source or "", data.target or ""
    found = []
    for way in range(1 + data.both_directions):
        source, target, script = names[way], names[1 - way], scripts[1 - way]
        way_back = data.both_directions and code(source) == MECAB.get(score.tokenizer, "")
        tokenizer = TOKENIZERS[script] if score.tokenizer == "auto" or way_back else score.tokenizer
        suffix = f"_{slug(source)}_{slug(target)}" if data.both_directions else ""
        more: dict[str, Metric] = {"chrfpp": CHRF(word_order=2, lowercase=score.lowercase)}
        if score.ter:
            more["ter"] = TER(normalized=script != "spaced", asian_support=script != "spaced")
        usual = _bleu(tokenizer, score.lowercase), CHRF(lowercase=score.lowercase)
        found.append(Direction(source, target, suffix, *usual, more))
    return found


def monitors(ways: Sequence[Direction]) -> dict[str, Literal["min", "max"]]:
    suffixes = ["", *(way.suffix for way in ways)]
    return {name + suffix: mode for suffix in suffixes for name, mode in MODES.items()}


def protocol(
    config: TranslationConfig, ways: Sequence[Direction], references: Mapping[str, int] = {}
) -> dict[str, str]:
    """`references` are counted by split. The signatures are the test's."""
    counts = {split: references[split] for split in ("val", "test") if split in references}
    told, count = dict[str, str](), counts.get("test", counts.get("val", 1))
    for number, way in enumerate(ways):
        for name, metric in way.metrics("test" in counts).items():
            # A signature has the number of references, once it is known. The way back has one.
            metric.corpus_score(["a"], [["a"]] * (1 if number else count))
            key = name if name.startswith("chrf") else name + way.suffix
            told.setdefault(key, str(metric.get_signature()))
    if len(set(counts.values())) > 1:
        told["references"] = "; ".join(f"{split} {each}" for split, each in counts.items())
    decode = config.decode
    test = f"beam {decode.beam}, length penalty {decode.length_penalty:g}"
    told["decoding"] = f"val greedy; test {test}" if decode.beam > 1 else "greedy"
    return told


def set_ranges(sizes: Mapping[str, int], ways: int, examples: int) -> dict[str, range]:
    """Return the examples of each named set, or all of them under no name."""
    ends = np.cumsum([0, *sizes.values()]) * ways
    named = {name: range(ends[n], min(examples, ends[n + 1])) for n, name in enumerate(sizes)}
    return {name: own for name, own in named.items() if own} or {"": range(examples)}


class Statistics:
    """What each example adds to the scores. Directions take turns, and sets follow each other.

    A score over both directions is their mean, but for the loss.
    """

    def __init__(
        self,
        ways: Sequence[Direction],
        hypotheses: list[str],
        references: References,
        losses: list[float],
        tokens: list[int],
        test: bool = False,
        sets: Mapping[str, int] = {},
    ) -> None:
        self.ways, self.count = ways[: len(hypotheses)], len(hypotheses)
        self.metrics = ways[0].metrics(test)
        self.losses, self.tokens = np.array(losses), np.array(tokens)
        self.sets = set_ranges(sets, len(ways), self.count)
        self.rows: dict[str, NDArray[np.float64]] = {}
        for within in self.sets.values():
            for number, way in enumerate(self.ways):
                own = slice(within.start + number, within.stop, len(ways))
                for name, metric in way.metrics(test).items():
                    # As sacreBLEU's own significance tests take them:
                    # https://github.com/mjpost/sacrebleu/blob/v2.6.0/sacrebleu/significance.py
                    found = metric._extract_corpus_statistics(
                        hypotheses[own], streams(references[own])
                    )
                    empty = np.zeros((self.count, len(found[0])))
                    self.rows.setdefault(name, empty)[own] = found

    def _parts(self) -> Iterator[tuple[str, list[NDArray[np.bool_]]]]:
        """Yield a pattern for the scores' names, and their examples in each direction."""
        numbers = np.arange(self.count)
        for name, own in {"": range(self.count), **self.sets}.items():
            within, prefix = (numbers >= own.start) & (numbers < own.stop), name and f"{name}/"
            each = [within & (numbers % len(self.ways) == n) for n in range(len(self.ways))]
            yield prefix + "{}", each
            for way, mask in zip(self.ways, each, strict=True):
                yield from [(prefix + "{}" + way.suffix, [mask])] * bool(way.suffix)

    def scores(self) -> dict[str, float]:
        scores = {}
        for pattern, masks in self._parts():
            for name, metric in self.metrics.items():
                sums = (self.rows[name][mask].sum(0).tolist() for mask in masks)
                each = (metric._compute_score_from_stats(own).score for own in sums)
                scores[pattern.format(name)] = fmean(each)
            counted = np.any(masks, 0)
            loss = math.fsum(self.losses[counted]) / int(self.tokens[counted].sum())
            scores[pattern.format("perplexity")] = math.exp(min(loss, 700))
            scores[pattern.format("loss")] = loss
        return scores

    def terms(self) -> dict[str, Terms]:
        terms = {}
        for pattern, masks in self._parts():
            for name, rows in self.rows.items():
                scaled = rows * [100, 1] if name == "ter" else rows  # edits, and reference words
                blocks = np.hstack([scaled * mask[:, None] for mask in masks])
                terms[pattern.format(name)] = Terms(blocks, FORMULAS.get(name, "mean"))
            counted = np.any(masks, 0)
            loss = mean_of(self.losses * counted, self.tokens * counted)
            terms[pattern.format("perplexity")] = loss._replace(formula="exp")
            terms[pattern.format("loss")] = loss
        return terms


def score(
    ways: Sequence[Direction],
    hypotheses: list[str],
    references: References,
    losses: list[float],
    tokens: list[int],
) -> dict[str, float]:
    """Return the scores of a validation."""
    return Statistics(ways, hypotheses, references, losses, tokens).scores()
