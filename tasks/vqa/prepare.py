"""Caching training data and new data: from tables and media to encoded splits."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raytrain.data.splits import complete_splits
from raytrain.data.usage import some
from raytrain.engine.devices import choose
from raytrain.errors import quote
from raytrain.storage import cache
from raytrain.task import Assets, NewData, OnProgress, Prepared

from .config import VideoData, VqaConfig
from .data.accuracy import normalised
from .data.dataset import LINKS, input_rows
from .data.encode import VERSION, build_vocabulary, write_splits
from .data.filters import Usable, filter_questions
from .data.heads import choose_head, fit_to_head
from .data.questions import Question, Splits, no_choices
from .data.sources import Source, read_new, read_source
from .data.vocabulary import FILE, TIME_UNIT, Head, Vocabulary, commonest, words
from .metrics import MONITORS
from .models.features import text_features, video_features, video_statistics
from .models.pretrained import Encoders, prepare_encoders
from .sample import sample_folder

STATISTICS_FILES = 512
HEAD_NAMES = {"open": "open-ended", "choice": "multiple-choice", "count": "counting"}


def _split(usable: Usable, source: Source, data: VideoData) -> tuple[Splits, list[str]]:
    # Validation should ask what the test asks. Held out by image, VQA-RAD's cannot see a model
    # learn about the images that its test shares with training, and picks checkpoints by chance.
    good, content = usable.splits, usable.video
    if data.hold_out == "question" or (data.hold_out == "auto" and source.shares_media):
        return complete_splits(
            good, lambda q: f"{content(q)} {words(q.text)}", data, "distinct questions"
        )
    return complete_splits(good, content, data, "videos or images")


def _normalised(splits: Splits, head: Head, data: VideoData, notes: list[str]) -> Splits:
    """Give open answers their standard form. The fingerprint is of the answers as read."""
    if head != "open" or not data.normalize_answers:
        return splits
    given = dict.fromkeys(
        a for own in splits.values() for q in own for a in q.answers or [q.answer]
    )
    if changed := [f"{quote(a)} is {quote(normalised(a))}" for a in given if normalised(a) != a]:
        notes.append(f"Answers are normalised (data.normalize_answers): {some(changed, 3)}.")

    def rewritten(question: Question) -> Question:
        several = tuple(map(normalised, question.answers))
        answer = commonest(several, 1)[0] if several else normalised(question.answer)
        return replace(question, answer=answer, answers=several)

    return {name: [*map(rewritten, own)] for name, own in splits.items()}


def _encoded(
    splits: Splits, usable: Usable, digest: str, assets: Assets, data: VideoData, root: Path
) -> dict[str, Any]:
    """Cache the questions as numbers. Returns the links to them and to their frames."""
    names = [each.media for split in splits.values() for each in split]
    texts = cache.asset_digests(
        {k: assets[k] for k in assets if k == FILE or k.startswith("text.")}
    )
    reading = data.max_words, data.normalize_answers
    key = (VERSION, digest, usable.frames.folder.name, names, reading, sorted(texts.items()))
    build = partial(write_splits, splits, assets, usable.number, data.max_words)
    questions = cache.entry(root, "vqa-questions", key, build)
    return {"questions": questions.name, "frames": usable.frames.folder.name}


def _linked(root: Path, links: Mapping[str, Any]) -> Path:
    return cache.entry(
        root, "vqa-data", links, lambda folder: (folder / LINKS).write_text(json.dumps(links))
    )


def _encode_video(
    links: dict[str, Any],
    train: Sequence[Question],
    usable: Usable,
    vocabulary: Vocabulary,
    encoders: Encoders,
    config: VqaConfig,
    devices: Sequence[torch.device],
    progress: OnProgress,
) -> None:
    """Run the frozen video encoder, and add links to its features and their statistics."""
    frames, cached = usable.frames, "video" in encoders.cached
    by_content = {usable.content(each): usable.number(each) for each in train}
    sample = [by_content[digest] for digest in sorted(by_content)[:STATISTICS_FILES]]
    if not (cached or config.model.standardise):
        return
    files = [number for number, digest in enumerate(frames.digests) if digest] if cached else sample
    rows, blank = input_rows(frames.index, vocabulary, config.data), config.data.frames == "blank"
    entry = video_features(frames, files, rows, blank, encoders.frozen("video", devices), progress)
    if cached:
        links["video"] = entry.name
    if config.model.standardise:
        links["weights"]["standardiser"] = video_statistics(entry, sample).name


def prepare(
    config: VqaConfig,
    root: Path,
    progress: OnProgress,
    devices: Sequence[torch.device] | None = None,
) -> Prepared:
    """`devices` run the frozen encoders. With none, as on a cluster's head, nothing is encoded."""
    data = config.data
    path = data.path or sample_folder(root, data.sample_videos, data.seed, progress)
    source = read_source(path, data, root)
    head = choose_head(source, config.model.head)
    sample = "the built-in synthetic sample of moving shapes"
    origin = f"{source.name}, in {path}" if data.path else sample
    notes = [f"Data: {origin}. The questions are {HEAD_NAMES[head]}."]
    notes += source.notes if data.path else []
    given = fit_to_head(source, head, notes)
    encoders = prepare_encoders(
        config, root, progress
    )  # before the decoding, which can take an hour
    usable = filter_questions(given, data, root, progress)
    splits, held = _split(usable, source, data)
    fingerprint, frames = usable.digest(head, splits), usable.frames
    splits = _normalised(splits, head, data, notes)
    still = frames.all_still([usable.number(each) for each in splits["train"]])
    vocabulary = build_vocabulary(splits["train"], head, still, data, "text" not in encoders.facts)
    assets = {**vocabulary.to_assets(), **encoders.assets()}
    if source.unit:
        assets[TIME_UNIT] = source.unit.encode()

    links = _encoded(splits, usable, fingerprint, assets, data, root)
    weights = {f"{part}.inner": entry.name for part, entry in encoders.entries.items()}
    links |= {"origin": encoders.origin(), "weights": weights}
    if devices is None:
        devices = [choose(config.train.device)]
    if devices and config.model.freeze_video:
        _encode_video(
            links, splits["train"], usable, vocabulary, encoders, config, devices, progress
        )
    if devices and "text" in encoders.cached:
        filled = [name for name, split in splits.items() if split]
        read = text_features(
            root / links["questions"], filled, encoders.frozen("text", devices), progress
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
        warnings=[*source.warnings, *usable.warnings, *encoders.warnings],
        settings=encoders.settings,
    )


def prepare_new(
    data: VideoData, path: Path, split: str, assets: Assets, root: Path, progress: OnProgress
) -> NewData:
    """No features are cached: the model has its encoders, and the data is read only once."""
    source, head = read_new(path, split, data, root), Vocabulary.from_assets(assets).head
    if head == "choice" and not any(each.choices for each in source.splits["test"]):
        raise no_choices(path)
    notes = [f"Data: {source.name}, in {path}.", *source.notes]
    usable = filter_questions(fit_to_head(source, head, notes), data, root, progress)
    digest = usable.digest(head, usable.splits)
    splits = _normalised(usable.splits, head, data, notes)
    links = _encoded(splits, usable, digest, assets, data, root)
    warnings = [*source.warnings, *usable.warnings]
    return NewData(_linked(root, links), len(splits["test"]), usable.skipped, notes, warnings)
