"""Checking the data and caching it: from tables and media to encoded splits."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from raytrain.data import cache
from raytrain.data.splits import SPLITS, complete_splits
from raytrain.errors import UsageError, listing, quote
from raytrain.task import Assets, NewData, OnProgress, Prepared

from .config import VideoData, VqaConfig
from .data import LINKS, seen_rows
from .encode import VERSION, build_vocabulary, write_splits
from .features import text_features, video_features, video_statistics
from .frames import Frames, cached_frames
from .metrics import MONITORS
from .pretrained import Encoders, gather
from .questions import Question, settle_choices
from .sample import sample_folder
from .sources import Source, read_new, read_source
from .vocabulary import FILE, Head, Vocabulary
from .words import words

Splits = Mapping[str, Sequence[Question]]
QUICK_FILES = 200
"""With more files than this, missing ones are reported without first decoding the rest."""
STATISTICS_FILES = 512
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
    deciding = source.splits.get("train", questions)
    if any(each.choices for each in deciding):
        questions, reading = settle_choices(questions, deciding, source.first_choice)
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


@dataclass(frozen=True)
class _Usable:
    """The questions whose rows and media are good, and the frames."""

    splits: Splits
    frames: Frames
    numbers: dict[Path | None, int]
    skipped: int
    warnings: list[str]

    def number(self, question: Question) -> int:
        return self.numbers[question.file]

    def content(self, question: Question) -> str:
        """Names a video by its bytes, so that copies of it stay in one split."""
        return self.frames.digests[self.number(question)] or ""

    def digest(self, head: Head, splits: Splits) -> str:
        rows = {
            name: [(self.content(q), q.text, q.answer, q.choices, q.kind) for q in split]
            for name, split in splits.items()
        }
        return cache.digest(head, rows)


def _usable(splits: Splits, data: VideoData, root: Path, progress: OnProgress) -> _Usable:
    """Decode the media, and refuse or skip what is bad."""
    strict = data.on_bad == "error"
    files = sorted({q.file for split in splits.values() for q in split if q.file and not q.flaw})
    if strict and len(files) > QUICK_FILES and (problems := _problems(splits, {})):
        raise _refuse(problems)
    frames = cached_frames(root, files, data, progress)
    broken = {file: why for file, why in zip(files, frames.problems, strict=True) if why}
    problems = _problems(splits, broken)
    if strict and problems:
        raise _refuse(problems)
    good = {
        name: [q for q in split if q.file and q.file not in broken and not q.flaw]
        for name, split in splits.items()
    }
    for name, split in good.items():
        vital = name == "train" or "train" not in good
        if not split and (vital or getattr(data, name) != "none"):
            found = listing(_problems({name: splits[name]}, broken))
            remedy = "" if vital else f"\nTo do without it, set data.{name}=none."
            raise UsageError(f"No question of the {name} split can be used:{found}{remedy}")
    lost = Counter({name: len(splits[name]) - len(good[name]) for name in SPLITS if name in good})
    counts = ", ".join(f"{count:,} {name}" for name, count in (+lost).items())
    warnings = [f"Skipped questions ({counts}):{listing(problems, 5)}"] if problems else []
    return _Usable(good, frames, {file: n for n, file in enumerate(files)}, lost.total(), warnings)


def _split(usable: _Usable, source: Source, data: VideoData) -> tuple[Splits, list[str]]:
    # Validation should ask what the test asks. Held out by image, VQA-RAD's cannot see a model
    # learn about the images that its test shares with training, and picks checkpoints by chance.
    good, content = usable.splits, usable.content
    if data.hold_out == "question" or (data.hold_out == "auto" and source.shares_media):
        return complete_splits(
            good, lambda q: f"{content(q)} {words(q.text)}", data, "distinct questions"
        )
    return complete_splits(good, content, data, "videos or images")


def _encoded(
    splits: Splits, usable: _Usable, digest: str, assets: Assets, data: VideoData, root: Path
) -> dict[str, Any]:
    """Cache the questions as numbers. Returns the links to them and to their frames."""
    names = [each.media for split in splits.values() for each in split]
    texts = {k: hashlib.sha256(v).hexdigest() for k, v in assets.items() if _shapes_text(k)}
    key = (VERSION, digest, usable.frames.folder.name, names, data.max_words, sorted(texts.items()))
    build = partial(write_splits, splits, assets, usable.number, data.max_words)
    questions = cache.entry(root, "vqa-questions", key, build)
    return {"questions": questions.name, "frames": usable.frames.folder.name}


def _shapes_text(asset: str) -> bool:
    return asset == FILE or asset.startswith("text.")


def _linked(root: Path, links: Mapping[str, Any]) -> Path:
    return cache.entry(
        root, "vqa-data", links, lambda folder: (folder / LINKS).write_text(json.dumps(links))
    )


def _see(
    links: dict[str, Any],
    train: Sequence[Question],
    usable: _Usable,
    vocabulary: Vocabulary,
    encoders: Encoders,
    config: VqaConfig,
    progress: OnProgress,
) -> None:
    """Run the frozen video encoder, and add links to its features and their statistics."""
    frames, cached = usable.frames, "video" in encoders.cached
    by_content = {usable.content(each): usable.number(each) for each in train}
    sample = [by_content[digest] for digest in sorted(by_content)[:STATISTICS_FILES]]
    if not (cached or config.model.standardise):
        return
    files = [number for number, digest in enumerate(frames.digests) if digest] if cached else sample
    rows, blank = seen_rows(frames.index, vocabulary, config.data), config.data.frames == "blank"
    entry = video_features(
        frames, files, rows, blank, encoders.frozen("video", config.train), progress
    )
    if cached:
        links["video"] = entry.name
    if config.model.standardise:
        links["weights"]["standardiser"] = video_statistics(entry, sample).name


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
    encoders = gather(config, root, progress)  # before the decoding, which can take an hour
    usable = _usable(given, data, root, progress)
    splits, held = _split(usable, source, data)
    fingerprint, frames = usable.digest(head, splits), usable.frames
    still = frames.all_still([usable.number(each) for each in splits["train"]])
    vocabulary = build_vocabulary(splits["train"], head, still, data, "text" not in encoders.facts)
    assets = {**vocabulary.to_assets(), **encoders.assets()}

    links = _encoded(splits, usable, fingerprint, assets, data, root)
    weights = {f"{part}.inner": entry.name for part, entry in encoders.entries.items()}
    links |= {"origin": encoders.origin(), "weights": weights}
    if config.model.freeze_video:
        _see(links, splits["train"], usable, vocabulary, encoders, config, progress)
    if "text" in encoders.cached:
        filled = [name for name, split in splits.items() if split]
        read = text_features(
            root / links["questions"], filled, encoders.frozen("text", config.train), progress
        )
        links["text"] = {name: entry.name for name, entry in read.items()}
    return Prepared(
        folder=_linked(root, links),
        fingerprint=fingerprint,
        examples={name: len(split) for name, split in splits.items()},
        metrics=MONITORS[head],
        assets=assets,
        skipped=usable.skipped,
        synthetic=data.path is None,
        notes=[*notes, *encoders.notes, *held],
        warnings=[*usable.warnings, *encoders.warnings],
        settings=encoders.settings,
    )


def prepare_new(
    data: VideoData, path: Path, split: str, assets: Assets, root: Path, progress: OnProgress
) -> NewData:
    """No features are cached: the model has its encoders, and the data is read only once."""
    source, head = read_new(path, split, data), Vocabulary.from_assets(assets).head
    if head == "choice" and not any(each.choices for each in source.splits["test"]):
        raise UsageError(
            f"This model picks among choices, and {path} has no 'choices' column, or columns a1, "
            "a2, and so on."
        )
    notes = [f"Data: {source.name}, in {path}."]
    usable = _usable(_fit_to_head(source, head, notes), data, root, progress)
    splits = usable.splits
    links = _encoded(splits, usable, usable.digest(head, splits), assets, data, root)
    return NewData(
        _linked(root, links), len(splits["test"]), usable.skipped, notes, usable.warnings
    )
