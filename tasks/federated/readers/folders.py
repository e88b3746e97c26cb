"""Images in a folder for each class, with or without a folder for each split around those."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from raytrain.data.lines import mended
from raytrain.data.splits import files_by_split
from raytrain.errors import UsageError
from raytrain.task import OnProgress

from ..config import LabelledData
from .listing import entries
from .source import MAX_BYTES, Found, Part, Source

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
USUAL_SIDE = 64
MAX_PIXELS = 1 << 26
SURVEYED = 200
"""Training images whose sizes decide the size of all."""
_FAILURES = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):  # 16 bits, which a conversion would clip
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, upright.convert("RGBA"))
    return upright.convert("RGB")


def decode(path: Path, size: tuple[int, int]) -> NDArray[np.uint8] | str:
    """Return (height, width, 3) bytes, stretched to `size`, or else what is wrong."""
    try:
        return np.asarray(_open(path).resize(size, Image.Resampling.BILINEAR))
    except UnidentifiedImageError:
        return f"{path} is not an image"
    except _FAILURES as error:
        return f"{path} cannot be read: {error}"


def to_grey(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    grey: NDArray[np.uint8] = pixels.mean(-1, np.float32, keepdims=True).round().astype(np.uint8)
    return grey


def _size(files: list[Path], side: int | None) -> tuple[int, int]:
    if side:
        return side, side
    sizes: Counter[tuple[int, int]] = Counter()
    for file in files[:: max(1, len(files) // SURVEYED)]:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(file, formats=FORMATS) as image,
            ):
                sizes[image.size] += 1
        except _FAILURES:
            continue
    commonest = max(sizes, key=sizes.__getitem__, default=(USUAL_SIDE, USUAL_SIDE))
    return commonest if max(commonest) <= USUAL_SIDE else (USUAL_SIDE, USUAL_SIDE)


def _read(splits: Mapping[str, list[Path]], data: LabelledData, progress: OnProgress) -> Source:
    first = "train" if "train" in splits else next(iter(splits))
    size, total = _size(splits[first], data.image_size), sum(map(len, splits.values()))
    if total * size[0] * size[1] * 3 > MAX_BYTES:
        raise UsageError(
            f"{total:,} images of {size[0]} × {size[1]} are over the limit of "
            f"{MAX_BYTES >> 20:,} MB. Lower data.image_size."
        )
    problems: list[str] = []
    decoded, done = {}, 0
    for split, files in splits.items():
        pixels = np.empty((len(files), size[1], size[0], 3), np.uint8)
        good: list[Path] = []
        for file in files:
            progress("Decoding images", done := done + 1, total)
            if isinstance(image := decode(file, size), str):
                problems.append(image)
            else:
                pixels[len(good)] = image
                good.append(file)
        decoded[split] = pixels[: len(good)], good
    grey = all((image == image[..., :1]).all() for image in decoded[first][0])
    parts = {
        split: Part(
            to_grey(pixels) if grey else pixels,
            [unicodedata.normalize("NFC", mended(file.parent.name)) for file in good],
            [f"{file.parent.name}/{file.name}" for file in good],
        )
        for split, (pixels, good) in decoded.items()
    }
    return Source("class folders", parts, problems=problems)


def _images(classes: list[Path]) -> list[Path]:
    return [f for each in classes for f in entries(each)[0] if f.suffix.lower() in SUFFIXES]


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    # A class may be called "train", but only a split holds folders of images.
    nested = {each: _images(entries(each)[1]) for each in folders}
    named = files_by_split(each for each, images in nested.items() if images)
    splits = {split: nested[folder] for split, folder in named.items()}
    if not splits and (images := _images(folders)):
        splits = {"train": images}
    if not splits:
        return None
    return Found([file for each in splits.values() for file in each], partial(_read, splits))
