"""The vocabulary of words and answers, and the normalization of their text."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from raytrain.task import Assets

PAD, UNKNOWN = 0, 1
FIRST_TOKEN = 1
"""Added to a pretrained tokenizer's ids, so that PAD means padding whatever its own is."""
_PUNCTUATION = r"\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f¡¿«»"
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^{_PUNCTUATION}{_UNSPACED}]+")
_TYPOGRAPHY = str.maketrans("‘’“”–−", "''\"\"--")
Head: TypeAlias = Literal["open", "choice", "count"]
FILE = "vocabulary.json"
TIME_UNIT = "time_unit.txt"
"""An asset of the models that were trained on segments."""


def plain(text: str) -> str:
    """`Yes`, `yes ` and `YES` are one answer, and so are `3` and `3.0`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY)
    text = " ".join(text.casefold().split() if text.isascii() else text.split())
    if not text[-1:].isdecimal():
        return text
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?e\+[0-9]{2}", text) and float(text).is_integer():
        return str(int(float(text)))
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def words(text: str) -> list[str]:
    return _WORD.findall(plain(text))


def tokens(answer: str) -> list[str]:
    """Unlike `words`, this keeps 2.5 whole."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", answer)


def commonest(items: Iterable[str], limit: int) -> list[str]:
    """Return the distinct items, commonest first. Ties go by first appearance."""
    return [item for item, _ in Counter(items).most_common(limit)]


class WordTokenizer:
    def __init__(self, vocabulary: Sequence[str], limit: int) -> None:
        self.ids = {word: number for number, word in enumerate(vocabulary, UNKNOWN + 1)}
        self.limit = limit

    def encode(self, question: str, choice: str = "") -> tuple[list[int], int]:
        """Return the ids of a question and a choice, and how many are the question's.

        When they are too long, each is sure of half the room.
        """
        first, second = (
            [self.ids.get(w, UNKNOWN) for w in words(text)] for text in (question, choice)
        )
        first = first[: max(self.limit // 2, self.limit - len(second))] or [UNKNOWN]
        return first + second[: self.limit - len(first)], len(first)


@dataclass(frozen=True)
class Vocabulary:
    head: Head
    words: list[str]
    answers: list[str]
    """The open head's outputs."""
    mean_count: float
    max_count: int
    clips: int
    clip_frames: int

    @classmethod
    def from_assets(cls, assets: Assets) -> "Vocabulary":
        return cls(**json.loads(assets[FILE]))

    def to_assets(self) -> Assets:
        return {FILE: json.dumps(asdict(self), ensure_ascii=False, indent=0).encode()}
