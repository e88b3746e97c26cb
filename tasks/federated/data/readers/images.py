"""Decoding images, from files or bytes, into arrays of one size."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from raytrain.data.images import DAMAGE, MAX_PIXELS, as_shown
from raytrain.errors import UsageError
from raytrain.task import OnProgress

from ...config import LabelledData
from .source import Part, Source, room

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
USUAL_SIDE = 64
SURVEYED = 200
"""Training images whose sizes decide the size of all."""
Levels: TypeAlias = tuple[int, int]
Encoded: TypeAlias = Path | bytes
FULL_RANGE = (0, 65535)
_FAILURES = (*DAMAGE, Image.DecompressionBombError)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def undecoded(images: Sequence[Any]) -> NDArray[Any]:
    """Return the inputs of a `Part` that `decoded` is yet to see."""
    return np.fromiter(images, object, len(images))


def levels_of(low: int, high: int) -> Levels | None:
    """Return a range that is to be spread: one under half of what 16 bits hold, or outside them."""
    return (low, high) if low < high and (high - low < 1 << 15 or low < 0 or high >> 16) else None


def to_bytes(levels: Levels, grey: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers are spread from the lowest level to the highest. Floats are 0 to 255."""
    low, high = levels
    spread = (
        grey if grey.dtype.kind == "f" else (grey.astype(np.int64) - low) * 256 // (high - low + 1)
    )
    return spread.clip(0, 255)


def to_floats(levels: Levels, grey: NDArray[Any]) -> NDArray[np.float32]:
    """Like `to_bytes`, with the lower bits as a fraction. Floats stay as they are."""
    if grey.dtype.kind == "f":
        return np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    low, high = levels
    spread = (grey.astype(np.float32).clip(low, high) - low) * (256 / (high - low + 1))
    return np.asarray(spread, np.float32)


def to_grey(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    grey: NDArray[np.uint8] = pixels.mean(-1, np.float32, keepdims=True).round().astype(np.uint8)
    return grey


@contextmanager
def _opened(image: Encoded) -> Iterator[Image.Image]:
    file = image if isinstance(image, Path) else io.BytesIO(image)
    with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
        yield opened


def can_open(image: Encoded) -> bool:
    with suppress(*_FAILURES), _opened(image):
        return True
    return False


def decode(
    image: Encoded, size: tuple[int, int], levels: Levels | None = None, deep: bool = False
) -> NDArray[Any] | str:
    """Return (height, width, 3) bytes, stretched to `size`, or else what is wrong.

    With `deep` it is (height, width, 1) floats, which keep all bits of grey.
    """
    path, levels = image if isinstance(image, Path) else "the input", levels or FULL_RANGE
    try:
        with _opened(image) as opened:
            if exact := deep and opened.mode[0] in "IF":
                upright = np.asarray(ImageOps.exif_transpose(opened))
                shown = Image.fromarray(to_floats(levels, upright))
            else:
                shown = as_shown(opened, partial(to_bytes, levels))
        pixels = np.atleast_3d(np.asarray(shown.resize(size, Image.Resampling.BILINEAR)))
    except UnidentifiedImageError:
        return f"{path} is not an image"
    except _FAILURES as error:
        return f"{path} cannot be read: {error}"
    return to_grey(pixels).astype(np.float32) if deep and not exact else pixels


def _size(images: NDArray[Any], side: int | None) -> tuple[int, int]:
    if side:
        return side, side
    sizes: Counter[tuple[int, int]] = Counter()
    for image in images[:: max(1, len(images) // SURVEYED)]:
        with suppress(*_FAILURES), _opened(image) as opened:
            sizes[opened.size] += 1
    commonest = max(sizes, key=sizes.__getitem__, default=(USUAL_SIDE, USUAL_SIDE))
    return commonest if max(commonest) <= USUAL_SIDE else (USUAL_SIDE, USUAL_SIDE)


def _depths(images: NDArray[Any]) -> tuple[Counter[str], Levels | None]:
    """Count the images of `deep` grey, of deep `colour` and of `bytes`, and find their levels."""
    counts, found = Counter[str](), []
    for image in images:
        with suppress(*_FAILURES), _opened(image) as opened:
            colour = "bytes" if ";16" not in str(getattr(opened, "tile", "")) else "colour"
            counts["deep" if opened.mode[0] in "IF" else colour] += 1
            if opened.mode[0] == "I":
                found += [int((grey := np.asarray(opened)).min()), int(grey.max())]
    return counts, levels_of(min(found, default=0), max(found, default=0))


def decoded(source: Source, data: LabelledData, progress: OnProgress) -> Source:
    """Put pixels in the place of `undecoded` inputs. The training images settle their form."""
    parts: Mapping[str, Part] = source.parts
    first = "train" if "train" in parts else next(iter(parts))
    size = _size(np.asarray(parts[first].inputs), data.image_size)
    depths, levels = _depths(np.asarray(parts[first].inputs))
    levels, total = data.grey_range or levels, sum(map(len, parts.values()))
    deep = data.image_bits == 16 and set(depths) == {"deep"}
    if total * size[0] * size[1] * (4 if deep else 3) > (limit := room(3)):
        raise UsageError(
            f"{total:,} images of {size[0]} × {size[1]} are over the limit of "
            f"{limit >> 20:,} MB. Lower data.image_size."
        )
    problems, done, found = list(source.problems), 0, {}
    for split, part in parts.items():
        shape = len(part), size[1], size[0], 1 if deep else 3
        pixels, good = np.empty(shape, np.float32 if deep else np.uint8), list[int]()
        for row, image in enumerate(np.asarray(part.inputs)):
            progress("Decoding images", done := done + 1, total)
            if isinstance(own := decode(image, size, levels, deep), str):
                problems.append(own if isinstance(image, Path) else f"{part.origins[row]}: {own}")
            else:
                pixels[len(good)] = own
                good.append(row)
        found[split] = replace(part.take(good), inputs=pixels[: len(good)])
    if not deep and all((each == each[..., :1]).all() for each in np.asarray(found[first].inputs)):
        found = {key: replace(p, inputs=to_grey(np.asarray(p.inputs))) for key, p in found.items()}
    cut = [
        f"{depths['colour']:,} images have 16 bits of colour, and only their upper 8 are read. "
        "Save them as 16-bit grey, or spread their levels over the whole range."
    ] * bool(depths["colour"])
    cut += [
        f"{depths['deep']:,} images have more than 8 bits of grey. As others do not, they are cut "
        "to 256 levels, between those of data.grey_range."
    ] * bool(depths["deep"] and len(depths) > 1)
    return replace(
        source, parts=found, problems=problems, warnings=source.warnings + cut, levels=levels
    )
