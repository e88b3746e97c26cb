"""`train.steps=0` scores the first weights."""

import pytest
import torch
from harness import curve, raytrain, refused, saved_steps, weights


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_steps_give_the_scores_of_the_weights_that_a_run_starts_from(ranks):
    trained = raytrain("submit task=toy train.steps=20 --name trained --json").json
    job = "submit task=toy train.init_from=trained train.steps=0 train.ema=0.9"
    result = raytrain(f"{job} optim.schedule=cosine --name zero --json", ranks=ranks)
    summary = result.json
    assert (summary["status"], summary["steps"], summary["best_step"]) == ("finished", 0, 0)
    for name in ("val/loss", "test/loss"):
        assert summary["metrics"][name] == pytest.approx(trained["metrics"][name])
    assert "train.ema" not in result.err
    assert (curve("zero"), saved_steps("zero")) == ({}, [0])
    torch.testing.assert_close(weights("zero"), weights("trained", trained["best_step"]))


def test_such_a_run_reaches_mlflow_and_can_then_be_trained(store):
    job = "submit task=toy optim.schedule=linear"
    summary = raytrain(f"{job} train.steps=0 --name zero --json", tracked=True).json
    logged = store.get_run(summary["mlflow_run_id"]).data.metrics
    assert logged["test/loss"] == summary["metrics"]["test/loss"]
    raytrain("resume zero train.steps=12")
    raytrain(f"{job} train.steps=12 --name whole")
    torch.testing.assert_close(weights("zero"), weights("whole"), atol=0, rtol=0)
    refused(f"{job} train.steps=-1", "train.steps")
