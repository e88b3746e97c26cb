"""Images in a folder for each class, with or without a folder for each split around those."""

import io
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from raytrain.data.folders import entries
from raytrain.data.images import DAMAGE, MAX_PIXELS, as_shown
from raytrain.data.splits import split_of
from raytrain.data.text import mended
from raytrain.errors import UsageError
from raytrain.task import OnProgress

from ...config import LabelledData
from .source import MAX_BYTES, NO_TEST, Files, Found, Part, Source, named_splits, wanted

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
USUAL_SIDE = 64
SURVEYED = 200
"""Training images whose sizes decide the size of all."""
Levels = tuple[int, int]
FULL_RANGE = (0, 65535)
_FAILURES = (*DAMAGE, Image.DecompressionBombError)


def _to_bytes(levels: Levels, grey: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers are spread from the lowest level to the highest. Floats are 0 to 255."""
    low, high = levels
    spread = (
        grey if grey.dtype.kind == "f" else (grey.astype(np.int64) - low) * 256 // (high - low + 1)
    )
    return spread.clip(0, 255)


@contextmanager
def _opened(path: Path | IO[bytes]) -> Iterator[Image.Image]:
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
        yield image


def _levels(files: list[Path]) -> Levels | None:
    """Return the range of the 16-bit images, if it is under half of what 16 bits hold."""
    found = []
    for file in files:
        with suppress(*_FAILURES), _opened(file) as image:
            if image.mode[0] == "I":
                found += [int((grey := np.asarray(image)).min()), int(grey.max())]
    low, high = min(found, default=0), max(found, default=0)
    return (low, high) if 0 < high - low < 1 << 15 else None


def decode(
    image: Path | bytes, size: tuple[int, int], levels: Levels | None = None
) -> NDArray[np.uint8] | str:
    """Return (height, width, 3) bytes, stretched to `size`, or else what is wrong."""
    path = image if isinstance(image, Path) else "the input"
    try:
        with _opened(image if isinstance(image, Path) else io.BytesIO(image)) as opened:
            shown = as_shown(opened, partial(_to_bytes, levels or FULL_RANGE))
        return np.asarray(shown.resize(size, Image.Resampling.BILINEAR))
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
        with (
            suppress(*_FAILURES),
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=FORMATS) as image,
        ):
            sizes[image.size] += 1
    commonest = max(sizes, key=sizes.__getitem__, default=(USUAL_SIDE, USUAL_SIDE))
    return commonest if max(commonest) <= USUAL_SIDE else (USUAL_SIDE, USUAL_SIDE)


def _no_classes(folders: list[Path]) -> str:
    return (
        f"data.path: the images lie directly in {' and '.join(map(str, folders))}, so they have "
        f"no labels. Each split needs a folder for each class, like {folders[0].name}/cat/1.png."
    )


def _read(splits: Files, flat: list[Path], data: LabelledData, progress: OnProgress) -> Source:
    """`flat` are folders of splits that hold images and no classes."""
    for folder in flat:
        if not (test := split_of(folder) == "test") or data.test != "none":
            raise UsageError(_no_classes([folder]) + f" {NO_TEST}" * test)
    splits = wanted(splits, data)
    first = "train" if "train" in splits else next(iter(splits))
    size, total = _size(splits[first], data.image_size), sum(map(len, splits.values()))
    if total * size[0] * size[1] * 3 > MAX_BYTES:
        raise UsageError(
            f"{total:,} images of {size[0]} × {size[1]} are over the limit of "
            f"{MAX_BYTES >> 20:,} MB. Lower data.image_size."
        )
    levels = data.grey_range or _levels(splits[first])
    problems: list[str] = []
    decoded, done = {}, 0
    for split, files in splits.items():
        pixels = np.empty((len(files), size[1], size[0], 3), np.uint8)
        good: list[Path] = []
        for file in files:
            progress("Decoding images", done := done + 1, total)
            if isinstance(image := decode(file, size, levels), str):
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
    read = {split: [files[0].parent.parent] for split, files in splits.items()}
    return Source("class folders", parts, problems=problems, files=read, levels=levels)


def _images(classes: list[Path]) -> list[Path]:
    return [f for each in classes for f in entries(each)[0] if f.suffix.lower() in SUFFIXES]


def _are_splits(folders: list[Path]) -> bool:
    """Tell `train` and `test` from classes such as `train`, `car` and `test tube`."""
    splits = {split_of(each) for each in folders}
    exact = sum(each.name.lower() in SPLIT_NAMES for each in folders)
    return exact > 1 or (None not in splits and len(splits) == len(folders))


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    # A class may be called "train", but only a split holds folders of images.
    nested = {each: _images(entries(each)[1]) for each in folders}
    named = named_splits([each for each, images in nested.items() if images])
    splits = {split: nested[folder] for split, folder in named.items()}
    flat = [each for each in folders if not nested[each] and _images([each])]
    if splits:
        flat = [each for each in flat if split_of(each) not in (None, *splits)]
    elif not flat:
        return None
    elif _are_splits(flat):
        raise UsageError(_no_classes(flat))
    else:
        splits, flat = {"train": _images(flat)}, []
    images = [file for each in splits.values() for file in each]
    return Found(images, partial(_read, splits, flat))
