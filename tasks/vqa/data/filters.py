"""Filtering out the questions whose row is bad, or whose media are missing or corrupt."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from raytrain.data import unusable
from raytrain.data.splits import SPLITS
from raytrain.errors import UsageError, listing
from raytrain.storage import cache
from raytrain.task import OnProgress

from ..config import VideoData
from .clips import Media, order
from .frames import Frames, cached_frames
from .questions import Question, Splits
from .vocabulary import Head

QUICK_FILES = 200
"""With more files than this, missing ones are reported without first decoding the rest."""


def _problems(splits: Splits, broken: Mapping[Media, str]) -> list[str]:
    """List what is wrong: each row with a flaw, and each bad file once, at its first use."""
    rows, files = [], {}
    for each in (question for split in splits.values() for question in split):
        if each.flaw:
            rows.append(f"{each.place}: {each.flaw}")
        elif each.media not in files and (each.file is None or each.file in broken):
            problem = broken[each.file] if each.file else "is missing"
            files[each.media] = f"{each.media[:200]} {problem} ({each.place})"
    return sorted(files.values(), key=lambda line: " is missing (" in line) + rows


def _refuse(problems: list[str], decoded: bool) -> UsageError:
    missing = any(" is missing (" in each for each in problems)
    hint = "Media are looked for from their table's folder, or in data.media." * missing
    if not decoded:
        hint += " No file has been decoded yet, which may find more."
    return unusable.refusal(problems, "files or rows", hint)


@dataclass(frozen=True)
class Usable:
    """The questions whose rows and media are good, and the frames."""

    splits: Splits
    frames: Frames
    numbers: dict[Media | None, int]
    skipped: int
    warnings: list[str]

    def number(self, question: Question) -> int:
        return self.numbers[question.file]

    def content(self, question: Question) -> str:
        """Names what a question sees: a video by its bytes, and any segment of it."""
        return self.frames.digests[self.number(question)] or ""

    def video(self, question: Question) -> str:
        """The same for all copies and segments of a video, so that they stay in one split."""
        return self.content(question).partition("@")[0]

    def digest(self, head: Head, splits: Splits) -> str:
        rows = {
            name: [
                (self.content(q), q.text, q.answer, q.choices, q.kind, *q.answers) for q in split
            ]
            for name, split in splits.items()
        }
        return cache.digest(head, rows)


def filter_questions(splits: Splits, data: VideoData, root: Path, progress: OnProgress) -> Usable:
    """Decode the media, and refuse or skip what is bad."""
    strict = data.on_bad == "error"
    named = {q.file for split in splits.values() for q in split if q.file and not q.flaw}
    files = sorted(named, key=order)
    if strict and len(files) > QUICK_FILES and (problems := _problems(splits, {})):
        raise _refuse(problems, decoded=False)
    frames = cached_frames(root, files, data, progress)
    broken = {file: why for file, why in zip(files, frames.problems, strict=True) if why}
    problems = _problems(splits, broken)
    if strict and problems:
        raise _refuse(problems, decoded=True)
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
    return Usable(good, frames, {file: n for n, file in enumerate(files)}, lost.total(), warnings)
