"""The global random generators of torch, NumPy and Python: seeding them, and putting them back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int, *, torch_too: bool = True) -> None:
    """All three are Mersenne Twisters, so each gets other bits, or they would draw alike."""
    if torch_too:
        torch.default_generator.manual_seed(seed)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)
    random.seed(seed)


@contextmanager
def kept_globals(*, torch_too: bool = True) -> Iterator[None]:
    """Whatever is seeded or drawn within it, the generators go on afterwards as they were."""
    ours = torch.default_generator.get_state() if torch_too else None
    numpys, pythons = np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        if ours is not None:
            torch.default_generator.set_state(ours)
        np.random.set_state(numpys)
        random.setstate(pythons)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with kept_globals():
        seed_globals(seed)
        yield


@contextmanager
def following_torch() -> Iterator[None]:
    """Seed NumPy and Python from the seed that the engine has given torch for this pass."""
    with kept_globals(torch_too=False):
        seed_globals(torch.initial_seed(), torch_too=False)
        yield
