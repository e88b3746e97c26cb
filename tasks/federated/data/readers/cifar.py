"""CIFAR-10 and CIFAR-100, in their binary and their Python form."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain.data.text import read_bytes, read_text
from raytrain.errors import UsageError, quote

from .source import Found, Part, Source, join, numbered, room

PIXELS = 3 * 32 * 32
LAYOUTS = {
    10: (r"data_batch_\d(\.bin)?", r"test_batch(\.bin)?", r"batches\.meta(\.txt)?"),
    100: (r"train(\.bin)?", r"test(\.bin)?", r"meta|fine_label_names\.txt"),
}
"""The names of the training batches, the test batch and the list of classes."""


class _Placeholder:
    """Stands in for NumPy's classes, so that a pickle runs none of their code either."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def contents(self) -> bytes:
        """Return an array's bytes, which Python 2 pickled as text."""
        data = max((x for x in self.state if isinstance(x, str | bytes | bytearray)), key=len)
        return data.encode("latin-1") if isinstance(data, str) else bytes(data)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        arrays = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if module.partition(".")[0] == "numpy" and name in arrays:
            return type(name, (_Placeholder,), {})
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {quote(f'{module}.{name}')}, which is not run")


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _unpickle(path: Path) -> dict[str, Any]:
    file = io.BytesIO(read_bytes(path, room(3)))
    try:
        loaded = _Unpickler(file, encoding="latin-1").load()
        return {_text(key): value for key, value in loaded.items()}
    except Exception as error:  # noqa: BLE001 (a damaged pickle can raise anything)
        raise UsageError(f"{path} is not a CIFAR file: {error}. Download it again.") from None


def _records(path: Path, count: int) -> tuple[NDArray[np.uint8], list[int]]:
    if path.suffix == ".bin":
        data, size = read_bytes(path, room(3)), PIXELS + (1 if count == 10 else 2)
        if not data or len(data) % size:
            raise UsageError(
                f"{path} is damaged: its {len(data):,} bytes are not whole records of {size:,}. "
                "Download it again."
            )
        records = np.frombuffer(data, np.uint8).reshape(-1, size)
        return records[:, -PIXELS:], records[:, -PIXELS - 1].tolist()
    batch, key = _unpickle(path), "labels" if count == 10 else "fine_labels"
    try:
        labels = [int(label) for label in batch[key]]
        pixels = np.frombuffer(batch["data"].contents(), np.uint8).reshape(len(labels), PIXELS)
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UsageError(
            f"{path} is not a CIFAR batch: expected a list of {key}, and {PIXELS:,} bytes of data "
            "for each."
        ) from None
    return pixels, labels


def _part(path: Path, classes: list[str]) -> Part:
    pixels, labels = _records(path, len(classes))
    for number, label in enumerate(labels, 1):
        if not 0 <= label < len(classes):
            raise UsageError(
                f"{path}, record {number}: the label {label} is not from 0 to {len(classes) - 1}."
            )
    images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Part(images, [classes[label] for label in labels], numbered(path, len(labels)))


def _classes(files: list[Path], count: int) -> list[str]:
    if not files:
        return [str(number) for number in range(count)]
    if files[0].suffix == ".txt":
        names: Any = read_text(files[0], 1 << 20).split()
    else:
        names = _unpickle(files[0]).get("label_names" if count == 10 else "fine_label_names")
    if not isinstance(names, list) or not len(set(map(_text, names))) == len(names) == count:
        raise UsageError(f"{files[0]} should name {count} different classes.")
    return [_text(name) for name in names]


def _found(count: int, train: list[Path], test: list[Path], names: list[Path]) -> Found:
    def read(*_: object) -> Source:
        classes = _classes(names, count)
        parts = {
            split: join({file.name: _part(file, classes) for file in files})
            for split, files in splits.items()
        }
        return Source(f"CIFAR-{count}", parts, classes)

    splits = {split: files for split, files in (("train", train), ("test", test)) if files}
    return Found([*train, *test, *names], read, splits)


def is_named(path: Path) -> bool:
    return any(re.fullmatch(each, path.name) for each in LAYOUTS[10][:2])


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    if any(file.suffix == ".bin" for file in files):  # or a folder with both forms reads twice
        files = [file for file in files if file.suffix in (".bin", ".txt")]
    for count, patterns in LAYOUTS.items():
        train, test, names = ([f for f in files if re.fullmatch(p, f.name)] for p in patterns)
        if train or test:
            return _found(count, train, test, names)
    return None
