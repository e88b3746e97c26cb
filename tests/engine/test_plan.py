"""Batches, seeds and schedules."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.plan import Plan
from raytrain.settings import registry


def plan(examples=50, **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return Plan(registry.configure({"task": "toy", **dotted}).config, examples)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 9), st.integers(0, 3))
def test_an_epoch_has_each_example_once_however_it_is_cut(examples, size, micro_batches, epoch):
    full = plan(examples, train__batch_size=size)
    accumulated = plan(examples, train__batch_size=size, train__micro_batches=micro_batches)
    seen = []
    for step in range(epoch * full.per_epoch + 1, (epoch + 1) * full.per_epoch + 1):
        indices, seeds = full.batch(step)
        parts = accumulated.micro_batches(step)
        assert np.array_equal(np.concatenate([part.indices for part in parts]), indices)
        assert np.array_equal(np.concatenate([part.seeds for part in parts]), seeds)
        assert len({part.dropout_seed for part in parts}) == min(micro_batches, len(indices))
        seen += indices.tolist()
    assert sorted(seen) == list(range(examples))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 90), st.booleans())
def test_batches_group_lengths_and_keep_to_their_size(lengths, size, by_tokens):
    key = "train.batch_tokens" if by_tokens else "train.batch_size"
    lengths = np.array(lengths)
    run = Plan(registry.configure({"task": "toy", key: size}).config, len(lengths), lengths)
    for epoch in (0, 1):
        batches = [run.batch(epoch * run.per_epoch + n + 1)[0] for n in range(run.per_epoch)]
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
        for batch in batches:
            cost = len(batch) * (lengths[batch].max() if by_tokens else 1)
            assert cost <= size or len(batch) == 1
        spans = sorted((lengths[batch].min(), lengths[batch].max()) for batch in batches)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))


def test_milestones_cut_the_rate_after_each():
    run = plan(optim__schedule="milestones", optim__milestones="3,1ep", optim__decay=0.1)
    factors = [lr_scale(run, step) for step in (3, 4, 7, 8)]
    assert factors == pytest.approx([1, 0.1, 0.1, 0.01])


def test_epochs_and_seeds_have_their_own_orders():
    batches = [plan(seed=seed).batch(step) for seed in (0, 1) for step in (1, 8)]
    assert len({tuple(indices) for indices, _ in batches}) == 4
    assert len({seed for _, seeds in batches for seed in seeds}) == 32


def test_steps_win_over_epochs():
    assert (plan(train__epochs=2).steps, plan(train__epochs=2, train__steps=5).steps) == (14, 5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", {1: 0.25, 4: 1, 99: 1}),
        ("linear", {2: 0.5, 5: 1, 10: 0.55, 15: 0.1, 99: 0.1}),
        ("cosine", {2: 0.5, 5: 1, 7: 0.1 + 0.45 * (1 + math.cos(math.pi / 5)), 10: 0.55, 99: 0.1}),
        ("inverse_sqrt", {4: 1, 16: 0.5, 64: 0.25, 9999: 0.1}),
    ],
)
def test_schedules_by_hand(schedule, expected):
    run = plan(optim__schedule=schedule, optim__warmup=4, optim__floor=0.1, train__steps=14)
    assert {step: lr_scale(run, step) for step in expected} == pytest.approx(expected)


def test_plateaus_cut_the_rate_down_to_the_floor():
    run = plan(optim__schedule="plateau", optim__floor=0.1)
    assert [lr_scale(run, 9, cuts) for cuts in (0, 1, 2, 9)] == [1, 0.5, 0.25, 0.1]


@pytest.mark.parametrize("growth", [1, 2])
def test_cosine_with_restarts_is_lrce_s(growth):
    """MSVD-QA's recipe, at 100 steps an epoch, against the paper's formula in epochs."""
    lr, floor, warm = 5e-5, 1e-8, 0.1
    settings = {"optim__warmup": "0.1ep", "optim__floor": floor / lr, "optim__cycle_growth": growth}
    run = plan(800, optim__schedule="cosine_restarts", **settings)
    start = 0
    for cycle in range(3):
        length, peak = growth**cycle, lr * 0.5**cycle
        for step in range(length * 100):
            u = step / 100
            share = (
                u / warm if u < warm else (1 + math.cos(math.pi * (u - warm) / (length - warm))) / 2
            )
            assert lr * lr_scale(run, start + step + 1) == pytest.approx(
                floor + (peak - floor) * share
            )
        start += length * 100
