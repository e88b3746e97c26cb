"""Tokenizing questions for a text encoder, by words or by its own tokenizer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain.data import hub
from raytrain.task import Assets, Indices

from .vocabulary import FIRST_TOKEN, PAD, Vocabulary, WordTokenizer

LONGEST_TOKEN = 200
"""In characters, generously. What is sure to be cut is not tokenized."""
AT_ONCE = 4096


def files_of(part: str, assets: Assets) -> Assets:
    """Return a pretrained encoder's own files, which are the assets named `PART.NAME`."""
    start = f"{part}."
    return {name.removeprefix(start): v for name, v in assets.items() if name.startswith(start)}


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    """(questions, choices, words), padded. Without choices, that axis has length 1."""
    firsts: NDArray[np.int32]
    """(questions, choices): where the second segment begins."""

    def trimmed(self) -> tuple[Indices, Indices]:
        """Return the ids without spare padding, and the segment of each."""
        ids = self.ids[:, :, : (self.ids != PAD).sum(-1).max()].astype(np.int64)
        return ids, (np.arange(ids.shape[-1]) >= self.firsts[..., None]).astype(np.int64)


class QuestionTokenizer:
    def __init__(self, assets: Assets, limit: int) -> None:
        self.limit = limit
        self._words = WordTokenizer(Vocabulary.from_assets(assets).words, limit)
        self._own = hub.tokenizer_of(files) if (files := files_of("text", assets)) else None

    def _encode(
        self, pairs: Sequence[tuple[str, str]], paired: bool
    ) -> list[tuple[list[int], int]]:
        if self._own is None:
            return [self._words.encode(*pair) for pair in pairs]
        room = self.limit * LONGEST_TOKEN
        sides = [[pair[side][:room] for pair in pairs] for side in range(1 + paired)]
        # A question that spells out a special token, like [SEP], is still only text.
        found = self._own(*sides, truncation=True, max_length=self.limit, split_special_tokens=True)
        rows = [[FIRST_TOKEN + id for id in ids] or [FIRST_TOKEN] for ids in found["input_ids"]]
        segments = found.get("token_type_ids") or [[] for _ in rows]
        return [
            (ids, next((at for at, kind in enumerate(kinds) if kind), len(ids)))
            for ids, kinds in zip(rows, segments, strict=True)
        ]

    def read(self, questions: Sequence[tuple[str, Sequence[str]]]) -> Tokens:
        """Encode each question, or each pair of it and one of its choices."""
        pairs = [(text, choice) for text, choices in questions for choice in choices or [""]]
        places = [(n, c) for n, (_, each) in enumerate(questions) for c in range(len(each) or 1)]
        most = max(len(choices) for _, choices in questions)
        encoded = [
            each
            for start in range(0, len(pairs), AT_ONCE)
            for each in self._encode(pairs[start : start + AT_ONCE], most > 0)
        ]
        longest = max(len(ids) for ids, _ in encoded)
        ids = np.zeros((len(questions), most or 1, longest), np.int32)
        firsts = np.zeros(ids.shape[:2], np.int32)
        for place, (row, first) in zip(places, encoded, strict=True):
            ids[place][: len(row)], firsts[place] = row, first
        return Tokens(ids, firsts)
