"""Checking the data and caching it: from tables and media to encoded splits."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from raytrain.data import cache
from raytrain.data.splits import SPLITS, complete_splits
from raytrain.errors import UsageError, listing, quote
from raytrain.task import OnProgress, Prepared

from .config import VqaConfig
from .encode import VERSION, build_vocabulary, write_splits
from .frames import Frames, cached_frames
from .metrics import MONITORS
from .questions import Question, settle_choices
from .sample import sample_folder
from .sources import Source, read_source
from .vocabulary import Head
from .words import words

Splits = Mapping[str, Sequence[Question]]
QUICK_FILES = 200
"""With more files than this, missing ones are reported without first decoding the rest."""
HEAD_NAMES = {"open": "open-ended", "choice": "multiple-choice", "count": "counting"}


def _is_count(question: Question) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", question.answer))


def _choose_head(source: Source, wanted: str) -> Head:
    train = [each for each in source.splits["train"] if not each.flaw]
    has_choices = any(each.choices for each in train)
    if wanted == "choice" and not has_choices:
        raise UsageError(
            "model.head=choice needs a 'choices' column, or columns a1, a2, and so on."
        )
    if wanted == "choice" or (wanted == "auto" and has_choices):
        return "choice"
    asks_counts = all(_is_count(q) and q.text.lower().startswith("how many") for q in train)
    return (
        "count"
        if wanted == "count" or (wanted == "auto" and (source.counts or asks_counts))
        else "open"
    )


def _fit_to_head(source: Source, head: Head, notes: list[str]) -> Splits:
    questions = [each for split in source.splits.values() for each in split]
    if any(each.choices for each in source.splits["train"]):
        questions, reading = settle_choices(questions, source.splits["train"], source.first_choice)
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


def _problems(splits: Splits, broken: Mapping[Path, str]) -> list[str]:
    """List what is wrong: each row with a flaw, and each bad file once, at its first use."""
    rows, files = [], {}
    for each in (question for split in splits.values() for question in split):
        if each.flaw:
            rows.append(f"{each.place}: {each.flaw}")
        elif each.media not in files and (each.file is None or each.file in broken):
            problem = broken[each.file] if each.file else "is missing"
            files[each.media] = f"{each.media[:200]} {problem} ({each.place})"
    return sorted(files.values(), key=lambda line: " is missing (" in line) + rows


def _refuse(problems: list[str]) -> UsageError:
    return UsageError(
        f"{len(problems):,} of the files or rows cannot be used:{listing(problems, 20)}\n"
        "Media paths are relative to their table. Mend these, or skip them with data.on_bad=skip."
    )


def _usable(
    splits: Splits, config: VqaConfig, root: Path, progress: OnProgress
) -> tuple[Splits, Frames, dict[Path, int], list[str]]:
    """Decode the media. Returns the good questions, the frames, each file's number and problems."""
    strict = config.data.on_bad == "error"
    files = sorted({q.file for split in splits.values() for q in split if q.file and not q.flaw})
    if strict and len(files) > QUICK_FILES and (problems := _problems(splits, {})):
        raise _refuse(problems)
    frames = cached_frames(root, files, config.data, progress)
    broken = {file: why for file, why in zip(files, frames.problems, strict=True) if why}
    problems = _problems(splits, broken)
    if strict and problems:
        raise _refuse(problems)
    good = {
        name: [q for q in split if q.file and q.file not in broken and not q.flaw]
        for name, split in splits.items()
    }
    for name, split in good.items():
        if not split and (name == "train" or getattr(config.data, name) != "none"):
            lost = listing(_problems({name: splits[name]}, broken))
            remedy = "" if name == "train" else f"\nTo do without it, set data.{name}=none."
            raise UsageError(f"No question of the {name} split can be used:{lost}{remedy}")
    return good, frames, {file: number for number, file in enumerate(files)}, problems


def prepare(config: VqaConfig, root: Path, progress: OnProgress) -> Prepared:
    data = config.data
    path = data.path or sample_folder(root, data.sample_videos, data.seed, progress)
    source = read_source(path, data)
    head = _choose_head(source, config.model.head)
    origin = (
        f"{source.name}, in {path}"
        if data.path
        else "the built-in synthetic sample of moving shapes"
    )
    notes = [f"Data: {origin}. The questions are {HEAD_NAMES[head]}."]
    given = _fit_to_head(source, head, notes)
    good, frames, numbers, problems = _usable(given, config, root, progress)

    def number(question: Question) -> int:
        assert question.file
        return numbers[question.file]

    def content(question: Question) -> str:
        """Names a video by its bytes, so that copies of it stay in one split."""
        return frames.digests[number(question)] or ""

    # Validation should ask what the test asks. Held out by image, VQA-RAD's cannot see a model
    # learn about the images that its test shares with training, and picks checkpoints by chance.
    if data.hold_out == "question" or (data.hold_out == "auto" and source.shares_media):
        splits, held = complete_splits(
            good, lambda q: f"{content(q)} {words(q.text)}", data, "distinct questions"
        )
    else:
        splits, held = complete_splits(good, content, data, "videos or images")
    lost = Counter({name: len(given[name]) - len(good[name]) for name in SPLITS if name in given})
    counts = ", ".join(f"{count:,} {name}" for name, count in (+lost).items())
    rows = {
        name: [(content(q), q.text, q.answer, q.choices, q.kind) for q in split]
        for name, split in splits.items()
    }
    fingerprint = cache.digest(head, rows)
    names = [each.media for split in splits.values() for each in split]
    key = (VERSION, fingerprint, frames.folder.name, names, data.max_words, data.answers)
    still = frames.all_still([number(each) for each in splits["train"]])
    vocabulary = build_vocabulary(splits["train"], head, still, data)

    def build(folder: Path) -> None:
        write_splits(splits, vocabulary, number, data.max_words, folder)
        (folder / "frames.json").write_text(json.dumps(frames.folder.name))

    return Prepared(
        folder=cache.entry(root, "vqa-questions", key, build),
        fingerprint=fingerprint,
        examples={name: len(split) for name, split in splits.items()},
        metrics=MONITORS[head],
        assets=vocabulary.to_assets(),
        skipped=lost.total(),
        synthetic=data.path is None,
        notes=[*notes, *held],
        warnings=[f"Skipped questions ({counts}):{listing(problems, 5)}"] if problems else [],
    )
