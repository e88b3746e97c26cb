"""What a question is about: a file, a folder of frames, embedded bytes, or a segment of these."""

import hashlib
import io
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image

from raytrain.data.files import in_order
from raytrain.data.folders import visible
from raytrain.data.images import DAMAGE
from raytrain.storage import cache

from .media import IMAGES, BadMediaError, Decoded, Sampler, Span, decode, frames_within

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


@dataclass(frozen=True)
class Stored:
    """The bytes that a table embeds, at their place in the cache."""

    digest: str
    file: Path
    offset: int
    size: int


Whole: TypeAlias = Path | Stored | bytes


@dataclass(frozen=True)
class Segment:
    whole: Whole
    span: Span


Media: TypeAlias = Whole | Segment


def _is_still(file: Path) -> bool:
    if file.suffix.lower() in (".png", ".webp"):
        with (
            suppress(*DAMAGE, Image.DecompressionBombError),
            Image.open(file, formats=IMAGES) as image,
        ):
            return not getattr(image, "is_animated", False)
    return file.suffix.lower() in PICTURES


def cut(whole: Whole, span: Span | None) -> Media:
    still = span and isinstance(whole, Path) and _is_still(whole)
    return Segment(whole, span) if span and not still else whole


def whole_of(media: Media) -> Whole:
    return media.whole if isinstance(media, Segment) else media


def order(media: Media) -> tuple[tuple[str, ...], str]:
    """Sorts as paths do, and quicker."""
    whole, span = whole_of(media), str(media.span) if isinstance(media, Segment) else ""
    return whole.parts if isinstance(whole, Path) else (digest_of(whole),), span


def pictures_in(folder: Path) -> list[Path]:
    return [each for each in visible(folder) if each.suffix.lower() in PICTURES]


def stamp_of(whole: Whole) -> object:
    """It changes with the contents, and needs no reading."""
    if not isinstance(whole, Path):
        return digest_of(whole)
    return (
        cache.stamps([whole, *pictures_in(whole)]) if whole.is_dir() else cache.stamps([whole])[0]
    )


def digest_of(whole: Whole) -> str:
    """The same for the same bytes, be they a file or embedded."""
    if isinstance(whole, Stored):
        return whole.digest
    if isinstance(whole, bytes):
        return hashlib.sha256(whole).hexdigest()[:32]
    if whole.is_dir():
        return cache.digest([*map(cache.file_digest, _frame_files(whole))])
    return cache.file_digest(whole)


def _frame_files(folder: Path) -> list[Path]:
    files = in_order(pictures_in(folder))
    series = {re.sub(r"\d+", "", file.stem): file.name for file in files}
    if len(series) != 1:
        names = " and ".join([*series.values()][:2]) or "no picture"
        raise BadMediaError(f"is no folder of one series of numbered frames: it has {names}")
    return files


def _open(whole: Whole) -> IO[bytes]:
    if isinstance(whole, Stored):
        with whole.file.open("rb") as file:
            file.seek(whole.offset)
            return io.BytesIO(file.read(whole.size))
    return io.BytesIO(whole) if isinstance(whole, bytes) else whole.open("rb")


def _decode_folder(folder: Path, size: int, sampler: Sampler, span: Span | None) -> Decoded:
    files, frames = _frame_files(folder), []
    if span and len(files) > 1:
        if not (span.in_frames or span.rate):
            raise BadMediaError("is a folder of frames, whose times need data.frame_rate")
        part = frames_within(span, np.arange(len(files) + 1) / (span.rate or 1))
        files = files[part.start : part.stop]
    clips = np.array(sampler(len(files)))
    for number in (numbers := np.unique(clips)):
        try:
            with files[number].open("rb") as file:
                frames.append(decode(file, size, lambda _: [[0]]).frames[0])
        except BadMediaError as error:
            raise BadMediaError(f"has a frame, {files[number].name}, that {error}") from None
    return Decoded(np.stack(frames), np.searchsorted(numbers, clips), len(files))


def decode_media(media: Media, size: int, sampler: Sampler, budget: float = math.inf) -> Decoded:
    whole, span = whole_of(media), media.span if isinstance(media, Segment) else None
    if isinstance(whole, Path) and whole.is_dir():
        return _decode_folder(whole, size, sampler, span)
    with _open(whole) as file:
        return decode(file, size, sampler, budget, span)
