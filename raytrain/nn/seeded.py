"""Random numbers that follow each example's seed, however a batch is cut or padded.

An element's number is a product modulo 2³² of odd random factors: one for its example and this call
of this layer, and one for its index along each other axis. That is multiply-shift hashing
(Dietzfelbinger, Hagerup, Katajainen and Penttonen, 1997), so only the high bits may be used. It
takes one multiplication for an element, and gives the same bits on every device.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.errors import UsageError
from raytrain.task import Seeds

SALTS = 1 << 20
"""The seed of the layers' first salts. Those of the axes' factors are their numbers."""
NEXT_SALT = 0x2C9277B5
"""A multiplier with a long period modulo 2³²."""
CACHED_AT_MOST = 1 << 16
"""Elements of the largest example whose factors are kept multiplied out, to save kernels."""


def keys_of(seeds: Seeds) -> Tensor:
    """Return the odd 32-bit number that stands for each seed."""
    return torch.from_numpy((seeds >> 32).astype(np.uint32).view(np.int32) | 1)


def _random_keys(seed: int, count: int, device: torch.device) -> Tensor:
    """NumPy keeps a bit generator's raw stream the same in every release."""
    return keys_of(np.random.PCG64(seed).random_raw(count)).to(device, non_blocking=True)


class Salt:
    """What tells a layer's calls apart: an even number, which leaves a key odd.

    As a tensor it makes `torch.compile` keep the calls in order, and trace equal blocks once for
    them all. It is never changed in place, since a compiled backward pass may read it again.
    """

    def __init__(self, first: Tensor) -> None:
        self.now = self.first = first

    def advance(self) -> None:
        """Every pass has the same salts, so each keeps its successor, which saves a kernel."""
        if (known := vars(self.now).get("successor")) is None:
            known = vars(self.now)["successor"] = self.now * NEXT_SALT
        self.now = known


class SeededLayer(nn.Module):
    """A layer that draws for each example. `dim` is its input's axis of examples.

    With `flattened`, that axis has the same number of consecutive rows for every example.
    """

    dim = 0
    flattened = False
    label = ""
    salt: Salt | None = None

    @property
    def seeded(self) -> bool:
        return _draws is not None and self.salt is not None

    def integers(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """While it is `seeded`: return a uniform int32 for each element of `x`."""
        salt = self.salt
        assert salt is not None
        shape = (x.movedim(self.dim, 0) if self.dim else x).shape
        if torch.compiler.is_compiling():
            leading, last, salt.now = _traced_factors(salt.now, shape, self.flattened, lengths)
            product = leading * last
        else:
            keys = _row_keys(salt.now, shape, self.flattened, lengths, self.label)
            salt.advance()
            if math.prod(shape[1:]) <= CACHED_AT_MOST:
                product = keys.view(-1, *[1] * (len(shape) - 1)) * _grid(shape[1:], keys.device)
            else:
                product = torch.mul(*_factors(keys, shape[1:]))
        drawn: Tensor = product.to(x.device)
        return drawn.movedim(0, self.dim) if self.dim else drawn

    def __getstate__(self) -> dict[str, Any]:
        """A copy is no layer of the model whose passes are seeded."""
        return {**super().__getstate__(), "salt": None}  # type: ignore[no-untyped-call]


class Draws:
    """What a model's seeded layers draw from, in one pass after another."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.layers = {n: m for n, m in model.named_modules() if isinstance(m, SeededLayer)}
        self.device = device
        self._salts = [Salt(each * 2) for each in _random_keys(SALTS, len(self.layers), device)]
        for (name, layer), salt in zip(self.layers.items(), self._salts, strict=True):
            layer.label, layer.salt = f"{type(layer).__name__} {name}".strip(), salt
        self._ticket = torch.empty((), dtype=torch.int64, device="cpu")
        self.calls: dict[int, Tensor] = {}
        """Of the last pass, by a ticket: 64 bits that each took from torch's CPU generator."""

    def begin(self, keys: Tensor | None) -> None:
        """Begin a pass with the `keys_of` its examples. It lasts through the backward pass.

        Without keys, and after `end`, the layers draw from torch's generator.
        """
        global _draws
        self.end()
        self.calls = {}
        if keys is not None and self.layers:
            _draws, self._keys = self, keys.to(self.device, non_blocking=True)

    def end(self) -> None:
        global _draws
        _draws = None
        for each in self._salts:
            each.now = each.first

    def keys(self, salt: Tensor) -> Tensor:
        """Return each example's factor for a new call, or the earlier ones for a repeated call.

        Activation checkpointing rewinds torch's generator and nothing else. So each call takes a
        ticket from it, and a ticket that comes again marks a repetition.
        """
        ticket = int(self._ticket.random_())
        if ticket not in self.calls:
            self.calls[ticket] = self._keys ^ salt
        return self.calls[ticket]


_draws: Draws | None = None
"""One for the process, as torch's generator is: a GPU's backward pass runs in another thread."""


def _row_keys(
    salt: Tensor, shape: Sequence[int], flattened: bool, lengths: Tensor | None, label: str
) -> Tensor:
    """Return the factor of each row of an input."""
    assert _draws is not None
    keys = _draws.keys(salt)
    examples, device = keys.shape[0], keys.device
    if shape and lengths is not None and lengths.shape == (examples,):
        lengths = lengths.to(device, non_blocking=True)
        owners = torch.repeat_interleave(lengths, output_size=shape[0])
        places = torch.arange(shape[0], device=device) - (lengths.cumsum(0) - lengths)[owners]
        return keys[owners] * _along(0, shape[0], device)[places]
    if shape and lengths is None and flattened and shape[0] % examples == 0:
        return torch.outer(keys, _along(0, shape[0] // examples, device)).flatten()
    if shape and lengths is None and shape[0] == examples:
        return keys
    got = "" if lengths is None else f" with lengths of the shape {list(lengths.shape)}"
    raise UsageError(
        f"The model's {label} draws from each example's seed, so it takes a row for each example, "
        f"and got the shape {list(shape)}{got} for {examples} examples. Make it with dim=1 if the "
        "examples are the second axis, or with flattened=True if each has equally many consecutive "
        "rows. For packed rows, call it with each example's number of them. For any other input, "
        "use torch's own dropout or noise."
    )


@lru_cache(maxsize=256)
def _table(axis: int, bits: int, device: torch.device) -> Tensor:
    return _random_keys(axis, 1 << bits, device)


@lru_cache(maxsize=4096)
def _along(axis: int, length: int, device: torch.device) -> Tensor:
    """Return the factors of an axis's indices. Those of a longer axis begin with the same."""
    return _table(axis, (length - 1).bit_length(), device)[:length]


def _factors(keys: Tensor, row: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return two small tensors whose product has a row of this shape for each key."""
    if not row:
        return keys, keys.new_ones(1)
    for axis, length in enumerate(row[:-1], 1):
        keys = keys.unsqueeze(-1) * _along(axis, length, keys.device)
    return keys.unsqueeze(-1), _along(len(row), row[-1], keys.device)


@lru_cache(maxsize=256)
def _grid(row: Sequence[int], device: torch.device) -> Tensor:
    return torch.mul(*_factors(torch.ones(1, dtype=torch.int32, device=device), row))


@torch.library.custom_op("raytrain::seeded_factors", mutates_args=())
def _traced_factors(
    salt: Tensor, shape: Sequence[int], flattened: bool, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `_factors` and the next salt. `torch.compile` fuses their product with its use.

    This reads the pass when it runs, so nothing is traced anew for a step or a micro-batch.
    """
    keys = _row_keys(salt, shape, flattened, lengths, "compiled layer of raytrain.nn")
    leading, last = _factors(keys, shape[1:])
    return leading.clone(), last.clone(), salt * NEXT_SALT  # the compiler reuses their memory


@_traced_factors.register_fake
def _(
    salt: Tensor, shape: Sequence[int], flattened: bool, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    leading, last = ([*shape[:-1], 1], shape[-1]) if len(shape) > 1 else (shape, 1)
    return salt.new_empty(leading), salt.new_empty(last), torch.empty_like(salt)
