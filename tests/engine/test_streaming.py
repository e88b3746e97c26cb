"""The batch sampler for streamed data."""

import tracemalloc
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.config import Config
from raytrain.engine.plan import Plan
from raytrain.engine.streaming import Streamed, permuted, plan_for


class Groups(Streamed):
    group_sizes = mix = batch = read_ahead = None

    def __init__(self, sizes, mix):
        self.group_sizes, self.mix = np.array(sizes), mix

    def __len__(self):
        return int(self.group_sizes.sum())


def planned(sizes, mix, seed=0, **train):
    return plan_for(Config(seed=seed, train=train), Groups(sizes, mix))


def epoch(plan, number=0):
    return [plan.batch(number * plan.per_epoch + step + 1)[0] for step in range(plan.per_epoch)]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=12),
    st.integers(1, 12),
    st.integers(3, 30),
    st.booleans(),
)
def test_an_epoch_has_every_row_once_in_the_usual_batch_sizes(sizes, mix, size, drop_last):
    plan = planned(sizes, mix, batch_size=size, drop_last=drop_last)
    batches = epoch(plan, 1)
    assert [*map(len, batches)] == [*map(len, epoch(Plan(plan.config, sum(sizes))))]
    rows = np.concatenate(batches).tolist()
    assert len({*rows}) == len(rows) == sum(sizes) - plan.dropped
    assert {*rows} <= {*range(sum(sizes))}


def test_the_order_follows_the_seed_and_the_epoch_and_not_the_micro_batches():
    def order(number=0, **settings):
        return np.concatenate(epoch(planned([50] * 9, 4, **settings), number)).tolist()

    assert order() == order(micro_batches=5) == order(loaders=3)
    assert len({tuple(each) for each in (order(), order(1), order(seed=1))}) == 3
    assert order()[:6] == [10, 3, 9, 18, 47, 14]  # stored runs resume in this order
    assert sum(abs(a - b) == 1 for a, b in pairwise(order())) < 0.1 * 450


def test_a_shuffle_sends_a_place_anywhere_equally_often():
    keys = np.arange(7000, dtype=np.uint64)
    counts = np.bincount(permuted(np.full(7000, 3), np.full(7000, 7), keys))
    assert counts == pytest.approx([1000] * 7, rel=0.1)


@cache
def uneven_groups():
    return np.random.default_rng(0).integers(20, 60, 400)


@pytest.mark.parametrize(
    ("size", "micro_batches", "nodes", "most"),
    [(128, 2, 2, 1.02), (100, 8, 2, 1.25), (256, 8, 4, 1.1), (128, 3, 3, 1.15)],
)
def test_a_node_needs_little_more_than_its_share_of_the_row_groups(
    size, micro_batches, nodes, most
):
    plan = planned(uneven_groups(), 32, batch_size=size, micro_batches=micro_batches)
    ends, needed = np.cumsum(uneven_groups()), [{} for _ in range(nodes)]
    for step in range(1, plan.per_epoch + 1):
        for number, part in enumerate(plan.micro_batches(step)):
            for group in np.searchsorted(ends, part.indices, side="right").tolist():
                needed[number % nodes].setdefault(group, []).append(step)
    assert sum(map(len, needed)) <= most * 400
    for steps in (steps for node in needed for steps in node.values()):
        assert max(steps) - min(steps) <= 60  # and only for one stretch of the epoch


def test_a_billion_rows_are_planned_in_little_memory_from_any_step():
    tracemalloc.start()
    plan = planned(np.full(20_000, 50_000), 64, batch_size=32)
    batches = [plan.batch(step)[0] for step in (1, 31_250_000, 200_000_001)]
    counted = Plan(plan.config, 10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.per_epoch == counted.per_epoch == 31_250_000
    assert len({*np.concatenate(batches).tolist()}) == 96
    assert peak < 3e6
