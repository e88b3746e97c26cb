"""Recommendation beside RecBole, on MovieLens-100k."""

import json

from common import Measured, measure, submit

from peers.environments import UNPICKLE, python_of, script
from peers.record import Bench, Comparison, Side, median_lap, points, times_of

SASREC_EPOCHS = 3


def _recbole(bench: Bench, model: str, epochs: int, **settings: object) -> Measured:
    command = python_of("recbole"), script("recbole_run"), model, epochs, json.dumps(settings)
    return measure(bench.work, "recbole", *command, **UNPICKLE)


def epoch(bench: Bench, model: str, epochs: int, more: str = "") -> Comparison:
    """raytrain runs twice as long, so that its figure does not rest on a few seconds."""
    epochs = bench.size(epochs, 2)
    peer = _recbole(bench, model, epochs)
    settings = f"model.name={model} train.epochs={2 * epochs} train.patience=0 {more}"
    data = f"data.path={peer.folder / 'data'}"
    ours = submit(bench.work, f"--config recommendation/recbole {settings}", data)
    mrr = dict(list(points(ours, "val/mrr_at_10").items())[:epochs])
    ndcg = points(ours, "val/ndcg_at_10")[max(mrr, key=mrr.__getitem__)]
    ends = list(times_of(ours, "val/loss").values())
    return Comparison(
        Side(median_lap(peer.result["times"][1:]), peer.megabytes, f"{peer.result['val']:.3f}"),
        Side(median_lap(ends), ours.megabytes, f"{ndcg:.3f}"),
        f"validation NDCG@10 in {epochs} epochs",
    )


def sasrec(bench: Bench) -> Comparison:
    """Double raytrain's epochs until its best checkpoint is as good as RecBole's."""
    few_users = {"user_inter_num_interval": "[0,21]"} if bench.smoke else {}
    theirs = bench.size(SASREC_EPOCHS, 1)
    peer = _recbole(bench, "SASRec", theirs, train_neg_sample_args=None, **few_users)
    goal, data = peer.result, f"data.path={peer.folder / 'data'}"
    for epochs in (1, 2, 4, 8, 16, 32):
        settings = f"task=recommendation model.name=sasrec train.epochs={epochs}"
        ours = submit(bench.work, settings, data)
        scores = {split: ours.result["metrics"][f"{split}/ndcg_at_10"] for split in ("val", "test")}
        if bench.smoke or all(score >= goal[split] for split, score in scores.items()):
            break
    else:
        raise RuntimeError(f"SASRec reached {scores}, and RecBole's {goal}.")
    seconds = ours.result["seconds"]["train"] + ours.result["seconds"]["evaluate"]
    return Comparison(
        Side(goal["times"][-1] - goal["times"][0], peer.megabytes, f"{goal['test']:.3f}"),
        Side(seconds, ours.megabytes, f"{scores['test']:.3f}"),
        f"test NDCG@10 after epochs {theirs} and {epochs}",
    )
