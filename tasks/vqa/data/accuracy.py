"""Comparing answers: VQA's normalisation and soft accuracy (Antol et al. 2015), and token F1."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from .vocabulary import plain, tokens

ENOUGH = 3
"""An answer that so many people gave is wholly right."""
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0", **{name: str(number) for number, name in enumerate(_NAMES)}}
_DROPPED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)|'")
_PUNCTUATION = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")


def soft_scores(answers: Sequence[str]) -> dict[str, float]:
    """Score each answer min(1, matches / 3), averaged over the ways to leave one person out.

    Among three or fewer that could never reach 1, so they are alternatives, and each is right.
    """
    if (total := len(answers)) <= ENOUGH:
        return dict.fromkeys(answers, 1.0)
    return {
        answer: (n * min(ENOUGH, n - 1) + (total - n) * min(ENOUGH, n)) / (ENOUGH * total)
        for answer, n in Counter(answers).items()
    }


@lru_cache(1 << 16)
def standard(answer: str) -> str:
    """Drop a plain answer's punctuation and articles, and write its small numbers in digits."""
    words = _PUNCTUATION.sub(" ", _DROPPED.sub("", answer)).split()
    kept = (_NUMBERS.get(word, word) for word in words if word not in ("a", "an", "the"))
    return " ".join(kept) or answer


def normalised(answer: str) -> str:
    """The `standard` form, unless that would lose a minus sign, or the shape of a box or range."""
    return (
        answer
        if re.search(r"^-\.?\d|^[\[(]?-?[\d.]+( ?[-/]|, )[-\d., ]+[\])]?$", answer)
        else standard(answer)
    )


def accuracy(guess: str, answers: Sequence[str], loosely: bool = True) -> float:
    """Several answers are compared `loosely`, in their `standard` form."""
    if loosely and len(answers) > 1:
        guess, answers = standard(guess), [*map(standard, answers)]
    return soft_scores(answers).get(guess, 0.0)


def token_f1(guess: str, answers: Sequence[str]) -> float:
    """The overlap of words with the best of the answers, as in SQuAD (Rajpurkar et al. 2016)."""
    said, *given = (Counter(tokens(normalised(plain(each)))) for each in (guess, *answers))
    return max(2 * (said & own).total() / max(1, said.total() + own.total()) for own in given)
