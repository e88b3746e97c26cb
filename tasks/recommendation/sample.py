"""The built-in sample: a synthetic catalogue with planted tastes, in a planted order."""

import numpy as np
import pyarrow as pa

from raytrain.engine.plan import derive_seed, stream
from raytrain.task import Indices

from .data.interactions import Interactions
from .models.base.ragged import spans

GENRES = ("blues", "folk", "funk", "jazz", "metal", "opera", "punk", "rap", "soul", "techno")
PER_GENRE = 40
STRAY = 5
"""Per cent of interactions with any item at all, which get low ratings."""


def sample(users: int, seed: int) -> Interactions:
    """Each user likes one genre, and goes through its items one or two at a time, an hour apart."""

    def below(name: str, count: int, limit: int) -> Indices:
        hashes = stream(derive_seed(seed, "sample", name), 0, count)
        return np.asarray(hashes % np.uint64(limit), np.int64)

    user, turn = spans(np.zeros(users, np.int64), 12 + below("length", users, 14))
    rows, items = len(user), len(GENRES) * PER_GENRE
    place = (1 + (below("step", rows, 10) < 3)).cumsum() % PER_GENRE
    stray = below("stray", rows, 100) < STRAY
    liked = below("taste", users, len(GENRES))[user] * PER_GENRE + place
    item = np.where(stray, below("any", rows, items), liked)
    return Interactions(
        user_ids=pa.array([f"user-{number + 1}" for number in range(users)]),
        item_ids=pa.array([f"{genre}-{n + 1}" for genre in GENRES for n in range(PER_GENRE)]),
        user=user.astype(np.int32),
        item=item.astype(np.int32),
        part=np.zeros(rows, np.int8),
        rating=np.where(stray, 1.0, 4.0) + below("rating", rows, 2),
        time=1.7e9 + 86400.0 * below("day", users, 100)[user] + 3600.0 * turn,
    )
