"""Encoding questions and labels. Everything here is learned from the training split alone."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.task import Assets

from ..config import VideoData
from .accuracy import soft_scores
from .questions import Question
from .tokens import QuestionTokenizer
from .vocabulary import FILE, Head, Vocabulary, commonest, words

VERSION = 3
IGNORED = -100
"""The label of an answer that the open head cannot give. It has no loss, and counts as wrong."""
MAX_WORDS = 50_000
MAX_TYPES = 12


def build_vocabulary(
    train: Sequence[Question], head: Head, still: bool, data: VideoData, own_words: bool
) -> Vocabulary:
    """A pretrained text encoder has its own tokens, and needs no words."""
    texts = (text for each in train if own_words for text in (each.text, *each.choices))
    counts = [int(each.answer) for each in train] if head == "count" else [0]
    given = (answer for each in train for answer in each.answers or [each.answer])
    return Vocabulary(
        head=head,
        words=commonest((word for text in texts for word in words(text)), MAX_WORDS),
        answers=commonest(given, data.answers) if head == "open" else [],
        mean_count=statistics.fmean(counts),
        max_count=max(10, *counts),
        clips=1 if still else sum(data.scales),
        clip_frames=1 if still else data.clip_frames,
    )


class _Baselines:
    """The baselines that see no picture: the commonest answer, overall or to the same question."""

    def __init__(self, train: Sequence[Question]) -> None:
        self.overall = Counter(each.answer for each in train)
        self.by_question: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for each in train:
            self.by_question[tuple(words(each.text))][each.answer] += 1
        self.favourite = self.overall.most_common(1)[0][0]

    def commonest(self, question: Question) -> str:
        return max(question.choices, key=self.overall.__getitem__, default=self.favourite)

    def from_question(self, question: Question) -> str:
        seen = self.by_question.get(tuple(words(question.text)), Counter())
        candidates = question.choices or seen or [self.favourite]
        return max(candidates, key=lambda answer: (seen[answer], self.overall[answer]))


def _type(question: Question) -> str:
    """The table's own type, or else the first word, spelled so that it can name a metric."""
    name = "_".join(words(question.kind) or words(question.text)[:1])
    return re.sub(r"\W", "", name)[:40] or "other"


def _label(question: Question, head: Head, outputs: Mapping[str, int]) -> int:
    if head == "choice":
        return question.choices.index(question.answer)
    if head == "count":
        return int(question.answer)
    known = (outputs[each] for each in (question.answer, *question.answers) if each in outputs)
    return next(known, IGNORED)


def _targets(split: Sequence[Question], outputs: Mapping[str, int]) -> dict[str, Any]:
    """Return the outputs that each question is trained towards, in proportion to their scores."""
    targets, shares = [], []
    for each in split:
        places = {text: each.choices.index(text) for text in each.choices} or outputs
        scores = soft_scores(each.answers or [each.answer])
        known = {places[answer]: score for answer, score in scores.items() if answer in places}
        targets.append(list(known))
        shares.append([score / sum(known.values()) for score in known.values()])
    return {
        "targets": pa.array(targets, pa.list_(pa.int64())),
        "shares": pa.array(shares, pa.list_(pa.float64())),
    }


def write_splits(
    splits: Mapping[str, Sequence[Question]],
    assets: Assets,
    media_number: Callable[[Question], int],
    max_words: int,
    folder: Path,
) -> None:
    """Write each split as a table, and its word ids as an array that can be memory-mapped."""
    vocabulary, tokenizer = Vocabulary.from_assets(assets), QuestionTokenizer(assets, max_words)
    types = commonest(map(_type, splits.get("train") or splits["test"]), MAX_TYPES)
    baselines = {}
    if "train" in splits:
        guesser = _Baselines(splits["train"])
        baselines = {"commonest_answer": guesser.commonest, "question_only": guesser.from_question}
    outputs = {answer: number for number, answer in enumerate(vocabulary.answers)}

    for name, split in splits.items():
        if not split:
            continue
        tokens, firsts = tokenizer.read([(each.text, each.choices) for each in split])
        np.save(folder / f"{name}.tokens.npy", tokens)
        np.save(folder / f"{name}.firsts.npy", firsts)
        several = {}
        if any(each.answers for each in split):
            several = {"answers": [each.answers or (each.answer,) for each in split]}
            several |= _targets(split, outputs) if vocabulary.head != "count" else {}
        table = pa.table(
            {
                "media": [each.media for each in split],
                "media_number": [media_number(each) for each in split],
                "question": [each.text for each in split],
                "choices": pa.array([each.choices for each in split], pa.list_(pa.string())),
                "answer": [each.answer for each in split],
                **several,
                "label": [_label(each, vocabulary.head, outputs) for each in split],
                "type": [kind if (kind := _type(each)) in types else "other" for each in split],
                **{key: [guess(each) for each in split] for key, guess in baselines.items()},
            }
        )
        with pa.ipc.new_file(folder / f"{name}.arrow", table.schema) as writer:
            writer.write_table(table)
    (folder / FILE).write_bytes(assets[FILE])
