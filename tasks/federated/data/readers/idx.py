"""The idx files of MNIST and Fashion-MNIST."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raytrain.data.folders import entries
from raytrain.data.splits import files_by_split, likely_split
from raytrain.data.text import open_bytes, read_bytes
from raytrain.errors import UsageError

from .source import MAX_BYTES, Files, Found, Part, Source, join, numbered, room

IMAGES = re.compile(r"(.*)images[-.]idx3-ubyte(\.gz)?")


def is_named(path: Path) -> bool:
    return IMAGES.fullmatch(path.name) is not None


def is_images(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_bytes(path) as file:
        return file.read(4) == bytes([0, 0, 8, 3])


def array(path: Path, axes: int) -> NDArray[np.uint8]:
    data, start = read_bytes(path, min(MAX_BYTES, room(3))), 4 + 4 * axes
    if len(data) < start or data[:4] != bytes([0, 0, 8, axes]):
        raise UsageError(f"{path} is not an idx file: it should start with {2048 + axes}.")
    shape = struct.unpack(f">{axes}I", data[4:start])
    if len(data) - start != math.prod(shape) or not math.prod(shape):
        raise UsageError(
            f"{path} is damaged: its header promises {' × '.join(map(str, shape))} bytes, and "
            f"{len(data) - start:,} follow. Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _part(images: Path, labels: Path) -> Part:
    pixels, numbers = array(images, 3), array(labels, 1)
    if len(pixels) != len(numbers):
        raise UsageError(
            f"{images} has {len(pixels):,} images, and {labels.name} has {len(numbers):,} labels."
        )
    return Part(pixels[..., None], list(map(str, numbers.tolist())), numbered(images, len(pixels)))


def _prefix(images: Path) -> str:
    return IMAGES.sub(r"\1", images.name)


def _split(images: Path) -> str:
    return "test" if "t10k" in _prefix(images) else likely_split(images.name) or "train"


def _labels_of(images: Path) -> Path:
    prefix = _prefix(images)
    pattern = re.escape(prefix) + r"labels[-.]idx1-ubyte(\.gz)?"
    for file in entries(images.parent)[0]:
        if re.fullmatch(pattern, file.name):
            return file
    raise UsageError(f"{images} has no {prefix}labels-idx1-ubyte beside it.")


def found(images: Files) -> Found:
    pairs = {split: {file: _labels_of(file) for file in files} for split, files in images.items()}
    splits = {split: [*each, *each.values()] for split, each in pairs.items()}

    def read(*_: object) -> Source:
        parts = {s: {f.name: _part(f, own[f]) for f in own} for s, own in pairs.items()}
        return Source("idx files", {split: join(each) for split, each in parts.items()})

    return Found([file for each in splits.values() for file in each], read, splits)


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    # A file and its packed twin have one prefix.
    sets = {_prefix(file): file for file in files if is_named(file)}
    named = files_by_split(sets.values(), _split)
    return found({split: [file] for split, file in named.items()}) if named else None
