"""NumPy's .npz files, as MedMNIST and Keras have them. Pickled arrays are never loaded."""

import math
import re
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raytrain.data.header import column_name
from raytrain.data.splits import SPLITS, is_held_out, likely_split
from raytrain.data.usage import columns_note, some
from raytrain.data.values import LARGEST, as_text
from raytrain.errors import UsageError
from raytrain.task import OnProgress

from ...config import LabelledData
from .clients import outer_name, owners
from .images import FULL_RANGE, Levels, levels_of, to_bytes, to_floats
from .source import NO_TEST, Files, Part, Source, join, room, text_part

ROLES = {
    "inputs": r"x|images?|imgs?|features?|inputs?|data|texts?|embeddings?|arr_0",
    "label": r"y|labels?|targets?|class(es)?|arr_1",
    "user": r"(user|client)(s|_ids?)?",
}
PER_EXAMPLE = 100
"""Bytes of its label and its name, as Python holds them."""
SMALLEST_SIDE = 4
Arrays: TypeAlias = Mapping[str, NDArray[Any]]
_JOINED = re.compile(r"^([xy])(?=tr|te|va)|(?<=[ntl])([xy])$")
"""The x of `Xtrain` and `testx`."""
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError, TokenError)


def matches(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        raise UsageError(f"{path} is a damaged .npz file: {error}.") from None


def _names(path: Path) -> list[str]:
    with _opened(path) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def _load(path: Path, names: Sequence[str], held: int = 0) -> Arrays:
    """Check the arrays' headers, and then unpack them. `held` bytes come from other files."""
    form, size = np.lib.format, 0
    with _opened(path) as archive:
        for name in names:
            with archive.open(f"{name}.npy") as file:
                first = form.read_magic(file) == (1, 0)
                shape, _, dtype = (
                    form.read_array_header_1_0 if first else form.read_array_header_2_0
                )(file)
            if dtype.hasobject or dtype.kind not in "biufUS" or not shape or not math.prod(shape):
                kind = "pickled objects, which could run code" if dtype.hasobject else "no examples"
                raise UsageError(f"{path}: {name} holds {kind}. Save plain arrays with np.savez.")
            # All but bytes may become floats.
            each = 1 if dtype == np.uint8 and len(shape) > 2 else max(4, dtype.itemsize)
            size += math.prod(shape) * each + shape[0] * PER_EXAMPLE
        if size + held > (limit := room(4)):
            raise UsageError(
                f"{path} is too large: unpacked, {some(names)} need {size / 2**30:,.1f} GB, and "
                f"the limit here is {max(0, limit - held) / 2**30:,.1f} GB. Use a part of it."
            )
        return {n: form.read_array(archive.open(f"{n}.npy"), allow_pickle=False) for n in names}


def _roles(path: Path, data: LabelledData) -> dict[str | None, dict[str, str]]:
    """Return the array of each role, by the split that the names tell."""
    given = {"inputs": data.inputs[0] if data.inputs else None, "label": data.label}
    given["user"], names = data.user, _names(path)
    found: dict[str | None, dict[str, str]] = {}
    for role, usual in ROLES.items():
        own = given[role]
        pattern = re.escape(outer_name([column_name(own)])) if own else usual
        for name in names:
            plain = outer_name([_JOINED.sub(r"_\1\2_", column_name(name))])
            if re.fullmatch(pattern, plain or "data") and (plain or role == "inputs"):
                split = likely_split(name) or likely_split(name[1:]) or likely_split(name[:-1])
                roles = found.setdefault(split, {})
                if roles.setdefault(role, name) != name:
                    raise UsageError(
                        f"{path} has both {roles[role]} and {name}. Choose with data.{role}."
                    )
    if not (found := {split: roles for split, roles in found.items() if "inputs" in roles}):
        raise UsageError(
            f"{path} has no array named like x or images. Name the arrays with data.inputs and "
            f"data.label. It has: {some(names) or 'none'}."
        )
    if None in found and len(found) > 1 and "train" not in found:
        found["train"] = found.pop(None)
    return {key: roles for key, roles in found.items() if key or len(found) == 1}


def _labels(array: NDArray[Any], told: str) -> list[str]:
    rows = array.reshape(len(array), -1)
    if rows.shape[1] > 1:
        if not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
            raise UsageError(
                f"{told} has {rows.shape[1]:,} values for each example, and they are not one-hot. "
                "An example has one label. Name another array with data.label."
            )
        rows = rows.argmax(1)
    return list(map(as_text, rows.ravel().tolist()))


def _channels_last(array: NDArray[Any]) -> NDArray[Any] | None:
    """Return (examples, height, width, 1 or 3), if the shape is that of images."""
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim == 4 and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    fits = array.ndim == 4 and array.shape[3] in (1, 3) and min(array.shape[1:3]) >= SMALLEST_SIDE
    return array if fits else None


def _inputs(
    arrays: Sequence[NDArray[Any]], data: LabelledData
) -> tuple[list[NDArray[Any]], Levels | None]:
    """Return images of bytes or floats, or rows of numbers. The first array settles the levels."""
    images = [each for each in map(_channels_last, arrays) if each is not None]
    if len(images) < len(arrays):
        return [each.reshape(len(each), -1).astype(np.float32) for each in arrays], None
    if all(each.dtype == np.uint8 for each in images):
        return images, None
    low, high = min(map(np.nanmin, images)), max(map(np.nanmax, images))
    if images[0].dtype.kind in "fb":  # from 0 to 1, they get the scale of an image file
        return [
            each.astype(np.float32) * (255 if 0 <= low <= high <= 1 else 1) for each in images
        ], None
    if data.grey_range in (None, FULL_RANGE) and 0 <= low <= high <= 255:
        return [each.astype(np.uint8) for each in images], None
    levels = data.grey_range or levels_of(int(low), int(high))
    if data.image_bits == 8:
        return [to_bytes(levels or FULL_RANGE, each).astype(np.uint8) for each in images], levels
    return [to_floats(levels or FULL_RANGE, each) for each in images], levels


def _usable(part: Part, problems: list[str]) -> Part:
    good = np.array([bool(label) for label in part.labels])
    if isinstance(part.inputs, np.ndarray) and part.inputs.dtype.kind == "f":
        good &= (abs(part.inputs) <= LARGEST).reshape(len(part), -1).all(1)
    bad = np.flatnonzero(~good)
    problems += [f"{part.origins[row]}: a value is missing or not finite" for row in bad]
    return part.take(np.flatnonzero(good).tolist()) if len(bad) else part


def _part(path: Path, roles: Mapping[str, str], arrays: Arrays, owner: str | None) -> Part:
    inputs = arrays[roles["inputs"]]
    for name in (name for name in roles.values() if len(arrays[name]) != len(inputs)):
        raise UsageError(
            f"{path}: {roles['inputs']} has {len(inputs):,} examples, and {name} has "
            f"{len(arrays[name]):,}."
        )
    labels, users = (
        _labels(arrays[roles[role]], f"{path}: {roles[role]}") if role in roles else []
        for role in ("label", "user")
    )
    labels, users = labels or ["?"] * len(inputs), [owner] * len(inputs) if owner else users
    if inputs.dtype.kind in "US":
        if (rows := inputs.reshape(len(inputs), -1)).shape[1] > 2:
            raise UsageError(f"{path}: {roles['inputs']} has more than two texts in a row.")
        return text_part([tuple(map(as_text, row)) for row in rows.tolist()], labels, users)
    origins = [f"{owner or path.name}, {roles['inputs']} #{n}" for n in range(len(inputs))]
    return Part(inputs, labels, origins, users)


def _converted(parts: Sequence[Part], data: LabelledData) -> tuple[list[Part], Levels | None]:
    arrays = [part.inputs for part in parts if isinstance(part.inputs, np.ndarray)]
    if len(arrays) < len(parts):
        return list(parts), None
    with np.errstate(over="ignore"):
        inputs, levels = _inputs(arrays, data)
    return [replace(p, inputs=own) for p, own in zip(parts, inputs, strict=True)], levels


def unlabelled(path: Path, data: LabelledData) -> Part:
    """Return the inputs of all the file's splits, for `predict`."""
    chosen = [{"inputs": roles["inputs"]} for roles in _roles(path, data).values()]
    arrays = _load(path, [roles["inputs"] for roles in chosen])
    parts = _converted([_part(path, roles, arrays, None) for roles in chosen], data)[0]
    return join({roles["inputs"]: part for roles, part in zip(chosen, parts, strict=True)})


def _by_split(
    path: Path, split: str, named: Container[str], data: LabelledData
) -> dict[str, dict[str, str]]:
    """A training file gives all its splits, but for those that have `named` files of their own."""
    own = _roles(path, data)
    if [*own] == ["test"] and split == "train" and data.path and not data.train_files:
        raise UsageError(
            f"{path} has only arrays of a test. To train on them, set data.train_files."
        )
    if len(own) == 1 or split != "train":
        found = {split: own.get(split) or own.get("test") or next(iter(own.values()))}
    else:
        found = {
            key: roles for key, roles in own.items() if key and (key == split or key not in named)
        }
    if data.test == "none" and len(found) > 1:
        found.pop("test", None)
    for key, roles in ((key, roles) for key, roles in found.items() if "label" not in roles):
        raise UsageError(
            f"{path} has no labels for {roles['inputs']}. Name their array with data.label. "
            f"It has: {some(_names(path))}." + f" {NO_TEST}" * (key == "test")
        )
    return found


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    clients, held = owners(splits, data), 0
    places, parts, used = [], [], {role: dict[str, None]() for role in ROLES}
    for split, path in ((split, path) for split, files in splits.items() for path in files):
        found = _by_split(path, split, () if clients else splits, data)
        arrays = _load(path, [name for roles in found.values() for name in roles.values()], held)
        held += sum(each.nbytes for each in arrays.values())
        for key, roles in found.items():
            places.append((key, f"{path}, {roles['inputs']}"))
            parts.append(_part(path, roles, arrays, clients.get(path)))
            for role, name in roles.items():
                used[role][name] = None
    (parts, levels), problems = _converted(parts, data), list[str]()
    named: dict[str, dict[str, Part]] = {split: {} for split in SPLITS}
    for (split, name), part in zip(places, parts, strict=True):
        named[split][name] = _usable(part, problems)
    names = {name: None for files in splits.values() for path in files for name in _names(path)}
    lost = [n for n in names if is_held_out(n) and not any(n in each for each in used.values())]
    return Source(
        f".npz arrays{' for each client' * bool(clients)}",
        {split: join(each) for split, each in named.items() if each},
        problems=problems,
        warnings=[f"These arrays are not used: {some(lost)}."] * bool(lost and data.test != "none"),
        levels=levels,
        notes=[columns_note([*names], {role: [*each] for role, each in used.items()}, "Arrays")],
    )
