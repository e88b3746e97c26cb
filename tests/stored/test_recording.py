"""The code still gives the losses, scores and data fingerprints of recording.json (record.py)."""

import json
from contextlib import closing
from pathlib import Path

import harness  # noqa: F401 (it says what the fork server loads)
import pytest
import record
from record_kit import as_released

from raytrain.testing.commands import Commands

STORED = json.loads(Path(__file__).with_name("recording.json").read_text())
TOLERANCE = 1e-3
"""Of a loss, relative, on a setup other than the recorded one."""


@pytest.fixture
def commands(home):
    with closing(Commands(home, Path.cwd())) as commands:
        yield commands


def test_every_case_is_recorded():
    assert (STORED["runs"].keys(), STORED["samples"].keys()) == (
        record.RUNS.keys(),
        record.SAMPLES.keys(),
    )


@pytest.mark.parametrize("name", record.SAMPLES)
def test_the_fingerprint_and_the_splits_are_as_recorded(name, commands):
    assert record.read(name, commands) == STORED["samples"][name]


@pytest.mark.parametrize("name", record.RUNS)
def test_the_losses_and_scores_are_as_recorded(name, commands):
    ours, stored, setup = record.train(name, commands), STORED["runs"][name], record.setup()
    assert (ours["fingerprint"], ours["examples"]) == (stored["fingerprint"], stored["examples"])
    ours["curves"] = as_released(ours["curves"])
    assert ours["curves"].keys() == stored["curves"].keys()
    if setup == STORED["setup"]:
        assert ours["curves"] == stored["curves"]
        return
    if setup["mkl"] != STORED["setup"]["mkl"]:
        pytest.skip("needs a torch built with MKL, which draws the masks of torch's dropout")
    # Rounding can turn one prediction, which moves a score such as accuracy by a whole step.
    for key in (key for key in stored["curves"] if key.endswith("/loss")):
        assert ours["curves"][key] == pytest.approx(stored["curves"][key], rel=TOLERANCE), key
