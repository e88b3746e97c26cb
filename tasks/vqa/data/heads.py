"""Choosing the head that the answers ask for, and reading them as that head needs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from raytrain.errors import UsageError, quote

from .columns import CHOICE_COLUMNS
from .questions import Question, Splits
from .sources import Source
from .vocabulary import Head


def _is_count(question: Question) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", question.answer))


def choose_head(source: Source, wanted: str) -> Head:
    train = [each for each in source.splits["train"] if not each.flaw]
    has_choices = any(each.choices for each in train)
    if wanted == "choice" and not has_choices:
        raise UsageError(f"model.head=choice needs a {CHOICE_COLUMNS}.")
    if wanted == "choice" or (wanted == "auto" and has_choices):
        return "choice"
    asks_counts = all(
        _is_count(q) and not q.answers and q.text.lower().startswith("how many") for q in train
    )
    counts = wanted == "count" or (wanted == "auto" and (source.counts or asks_counts))
    return "count" if counts else "open"


_READINGS: dict[str, Callable[[Question], int]] = {
    "the text of a choice": lambda q: q.choices.index(q.answer) if q.answer in q.choices else -1,
    "the id of a choice": lambda q: q.marks.index(q.answer) if q.answer in q.marks else -1,
    "letters": lambda q: ord(q.answer) - ord("a") if len(q.answer) == 1 else -1,
    "numbers from 0": lambda q: int(q.answer) if _is_count(q) else -1,
    "numbers from 1": lambda q: int(q.answer) - 1 if _is_count(q) else -1,
}
"""The ways in which an answer may give the place of its choice."""


def _resolve_choices(
    questions: Sequence[Question], train: Sequence[Question], first: int | None
) -> tuple[list[Question], str]:
    """Turn each answer into the text of its choice, and say how the answers were read.

    They may be that text, a letter or a number. The training rows decide for all.
    """
    usable = [each for each in train if not each.flaw]
    fits = {
        name: sum(0 <= read(each) < len(each.choices) for each in usable)
        for name, read in _READINGS.items()
    }
    best = max(fits, key=fits.__getitem__) if first is None else f"numbers from {first}"
    if first is None and best == "numbers from 0" and fits[best] == fits["numbers from 1"]:
        raise UsageError(
            "The answers are numbers of choices, and could count from 0 or from 1. "
            "Set data.first_choice=0 or data.first_choice=1."
        )

    def resolve(question: Question) -> Question:
        if question.flaw:
            return question
        if len(question.choices) < 2:
            return replace(question, flaw="there are fewer than two choices")
        if not 0 <= (number := _READINGS[best](question)) < len(question.choices):
            flaw = (
                f"the answer {quote(question.answer)} is none of the choices (answers are {best})"
            )
            return replace(question, flaw=flaw)
        places = (_READINGS[best](replace(question, answer=each)) for each in question.answers)
        several = tuple(question.choices[n] for n in places if 0 <= n < len(question.choices))
        return replace(question, answer=question.choices[number], answers=several)

    return [resolve(each) for each in questions], best


def fit_to_head(source: Source, head: Head, notes: list[str]) -> Splits:
    questions = [each for split in source.splits.values() for each in split]
    deciding = source.splits.get("train", questions)
    if any(each.choices for each in deciding):
        questions, reading = _resolve_choices(questions, deciding, source.first_choice)
        notes.append(f"The answers are read as {reading}.")
    if head != "choice":
        questions = [replace(each, choices=()) if each.choices else each for each in questions]
    if head == "count":
        questions = [
            q if q.flaw or _is_count(q) else replace(q, flaw=f"{quote(q.answer)} is not a count")
            for q in questions
        ]
    rest = iter(questions)
    return {name: [next(rest) for _ in split] for name, split in source.splits.items()}
