"""Corpus BLEU and chrF from sacreBLEU, and perplexity, for each direction."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Literal

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from .config import TranslationConfig

TOKENIZERS = {"spaced": "13a", "han": "zh", "unspaced": "char"}
MODES: Mapping[str, Literal["min", "max"]] = {
    "bleu": "max",
    "chrf": "max",
    "perplexity": "min",
    "loss": "min",
}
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

    def score(self, hypotheses: list[str], references: References) -> dict[str, float]:
        return {
            "bleu": self.bleu.corpus_score(hypotheses, streams(references)).score,
            "chrf": self.chrf.corpus_score(hypotheses, streams(references)).score,
        }


def streams(references: References) -> list[list[str]]:
    """Return the first references, the second ones and so on, as sacreBLEU reads its files."""
    rows = ([each] if isinstance(each, str) else each for each in references)
    return list(map(list, zip_longest(*rows, fillvalue="")))


def slug(language: str) -> str:
    return re.sub(r"\W+", "_", language).lower()


def directions(config: TranslationConfig, scripts: Sequence[str]) -> list[Direction]:
    """`scripts` are those of the source and the target language."""
    data, score = config.data, config.score
    names = data.source or "", data.target or ""
    found = []
    for way in range(1 + data.both_directions):
        source, target = names[way], names[1 - way]
        tokenizer = TOKENIZERS[scripts[1 - way]] if score.tokenizer == "auto" else score.tokenizer
        suffix = f"_{slug(source)}_{slug(target)}" if data.both_directions else ""
        # `force` silences advice about text that looks tokenized, which would come at every score.
        bleu = BLEU(lowercase=score.lowercase, tokenize=tokenizer, force=True)
        found.append(Direction(source, target, suffix, bleu, CHRF(lowercase=score.lowercase)))
    return found


def monitors(ways: Sequence[Direction]) -> dict[str, Literal["min", "max"]]:
    suffixes = ["", *(way.suffix for way in ways)]
    return {name + suffix: mode for suffix in suffixes for name, mode in MODES.items()}


def protocol(
    config: TranslationConfig, ways: Sequence[Direction], references: Mapping[str, int] = {}
) -> dict[str, str]:
    """`references` are counted by split. The signatures are the test's."""
    counts = {split: references[split] for split in ("val", "test") if split in references}
    told, count = {}, counts.get("test", counts.get("val", 1))
    for number, way in enumerate(ways):
        # A signature has the number of references, once it is known. The way back has one.
        way.score(["a"], [["a"] * (1 if number else count)])
        told[f"bleu{way.suffix}"] = str(way.bleu.get_signature())
    told["chrf"] = str(ways[0].chrf.get_signature())
    if len(set(counts.values())) > 1:
        told["references"] = "; ".join(f"{split} {each}" for split, each in counts.items())
    decode = config.decode
    test = f"beam {decode.beam}, length penalty {decode.length_penalty:g}"
    told["decoding"] = f"val greedy; test {test}" if decode.beam > 1 else "greedy"
    return told


def _likelihood(losses: Sequence[float], tokens: Sequence[int]) -> dict[str, float]:
    loss = math.fsum(losses) / sum(tokens)
    return {"perplexity": math.exp(min(loss, 700)), "loss": loss}


def score(
    ways: Sequence[Direction],
    hypotheses: list[str],
    references: References,
    losses: list[float],
    tokens: list[int],
) -> dict[str, float]:
    """Score examples whose directions take turns. Overall scores are means, but for the loss."""
    each = {}
    for number, way in enumerate(ways[: len(hypotheses)]):
        own = slice(number, None, len(ways))
        each[way.suffix] = way.score(hypotheses[own], references[own])
        each[way.suffix] |= _likelihood(losses[own], tokens[own])
    overall = {name: fmean(own[name] for own in each.values()) for name in each[ways[0].suffix]}
    apart = {name + suffix: x for suffix, scores in each.items() for name, x in scores.items()}
    return overall | _likelihood(losses, tokens) | apart
