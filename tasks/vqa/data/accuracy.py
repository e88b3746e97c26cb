"""VQA's soft accuracy (Antol et al. 2015), for questions that several people have answered."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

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


def accuracy(guess: str, answers: Sequence[str], loosely: bool = True) -> float:
    """Several answers are compared `loosely`, in their `standard` form."""
    if loosely and len(answers) > 1:
        guess, answers = standard(guess), [*map(standard, answers)]
    return soft_scores(answers).get(guess, 0.0)
