"""Looking at a few examples of a user's data set: what it holds, and whether it is random."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raytrain.engine.generators import kept_globals
from raytrain.engine.plan import derive_seed
from raytrain.simple.examples import Examples, is_numbers
from raytrain.simple.predictor import InputTensor
from raytrain.storage import cache

PROBED = 16
DEPTH = 6


def leaves(value: Any, depth: int = DEPTH) -> Iterator[Any]:
    """Yield an example's arrays, numbers and texts, from any containers and objects."""
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    elif isinstance(value, Image.Image | np.generic):
        yield np.asarray(value)
    elif isinstance(value, np.ndarray | str | bytes | int | float | PurePath):
        yield value
    elif depth:
        inner = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else inner.values():
            yield from leaves(each, depth - 1)


def _exact(leaf: Any) -> object:
    if isinstance(leaf, np.ndarray):
        return leaf.tolist() if leaf.dtype == object else hashlib.sha256(leaf.tobytes()).hexdigest()
    return repr(leaf)


def exact(value: Any) -> str:
    """Return a digest of every bit of an example or a batch."""
    return cache.digest([*map(_exact, leaves(value))])


def _rough(leaf: Any, root: str) -> object:
    """The same on another processor or JPEG decoder, and after the data has moved."""
    if isinstance(leaf, np.ndarray | float) and np.asarray(leaf).dtype.kind in "fcu":
        sizes = np.abs(np.nan_to_num(leaf)).astype(np.float64)
        return sizes.shape, f"{sizes.sum():.3g}"
    return str(leaf).replace(root, "") if isinstance(leaf, str | PurePath) else _exact(leaf)


@dataclass(frozen=True)
class Probe:
    digest: str
    """Of the size, and of some examples if they repeat."""
    repeats: bool
    """Whether an example is the same when it is loaded again under its seed."""
    augments: bool
    """Whether it is another under another seed."""
    first_tensor: InputTensor | None


def _first_list(example: Any) -> InputTensor | None:
    """A Hugging Face data set without a format has lists, which a batch turns into tensors."""
    for each in filter(is_numbers, example.values() if isinstance(example, dict) else ()):
        with suppress(ValueError, TypeError):  # it is ragged, or has gaps
            tensor = torch.tensor(each)
            return InputTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    return None


def probe(data: Examples, root: str) -> Probe:
    """`root` is where the data lies."""
    rough, repeats, augments = list[object](), True, False
    with kept_globals():
        for number in data.numbers_of(data.probed(PROBED)).tolist():
            seeds = [derive_seed("probe", number, turn) for turn in (0, 0, 1)]
            examples = [data.example(number, seed) for seed in seeds]
            first, again, other = ([*leaves(each)] for each in examples)
            repeats &= [*map(_exact, first)] == [*map(_exact, again)]
            augments |= [*map(_exact, first)] != [*map(_exact, other)]
            rough.append([_rough(each, root) for each in first])
    arrays = (each for each in first if isinstance(each, np.ndarray) and each.dtype.kind in "fiub")
    usual = next((InputTensor(each.shape, each.dtype.name) for each in arrays), None)
    usual = usual or _first_list(examples[0])
    return Probe(cache.digest(data.identity(), repeats and rough), repeats, augments, usual)
