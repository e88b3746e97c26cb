"""Recommendation beside RecBole and RecTools on MovieLens-100k, and implicit on Gowalla."""

import sys
from functools import cache

from common import Measured, measure, submit

from peers.environments import UNPICKLE, movielens, python_of, script
from peers.record import Bench, Comparison, Side, median_lap, median_side, points, times_of

SASREC_TARGET, SASREC_MOST = 0.098, 40
ALS, ALS_STEPS = "model.l2=30 model.confidence=29", 4
"""As implicit_run.py has it, whose `alpha` is the whole weight of an interaction."""


def _recbole(bench: Bench, model: str, epochs: int) -> Measured:
    command = python_of("recbole"), script("recbole_run"), model, epochs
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
    """Training time until a validation reaches the target. A first run finds raytrain's epoch."""
    target, every = SASREC_TARGET * (not bench.smoke), bench.size(5, 1)
    table = movielens() / "ml-100k.inter"
    command = python_of("rectools"), script("rectools_run"), table, target, every, SASREC_MOST
    peer = measure(bench.work, "rectools", *command)
    job = "task=recommendation model.name=sasrec eval.exclude_seen=true train.patience=0"
    length = f"train.epochs={bench.size(SASREC_MOST // 2, 1)} train.eval_every={every}ep"
    scores = points(submit(bench.work, f"{job} {length}", f"data.path={table}"), "val/ndcg_at_10")
    reached = [step for step, score in scores.items() if score >= target]
    if not reached:
        raise RuntimeError(f"SASRec reached only {max(scores.values())}.")
    once = f"train.steps={reached[0]} train.eval_every={reached[0]}"
    ours = submit(bench.work, f"{job} {once}", f"data.path={table}")
    own = "{val/ndcg_at_10:.3f} and {test/ndcg_at_10:.3f}".format_map(ours.result["metrics"])
    return Comparison(
        Side(
            peer.result["seconds"],
            peer.megabytes,
            "{val:.3f} and {test:.3f}".format_map(peer.result),
        ),
        Side(ours.result["seconds"]["train"], ours.megabytes, own),
        "validation and test NDCG@10",
    )


@cache
def _gowalla(bench: Bench) -> list[tuple[Measured, Measured]]:
    """Both sides fit and then rank, in turns."""
    split = measure(
        bench.work, "data", sys.executable, script("gowalla_split"), bench.data / "gowalla"
    )
    command = python_of("implicit"), script("implicit_run"), split.folder / "data", ALS_STEPS
    job = f"task=recommendation model.name=als {ALS} train.steps={ALS_STEPS} train.eval_every=99"
    return [
        (
            measure(bench.work, "implicit", *command, OPENBLAS_NUM_THREADS="1"),  # as it asks
            submit(bench.work, job, f"data.path={split.folder / 'data'}"),
        )
        for _ in range(bench.size(3, 1))
    ]


def gowalla(bench: Bench, part: str) -> Comparison:
    """`part` is the fit, or the ranking of the test."""
    theirs, own = [], []
    for peer, ours in _gowalla(bench):
        theirs.append(Side(peer.result[part], peer.megabytes, f"{peer.result['test']:.3f}"))
        val, test = (times_of(ours, f"{split}/ndcg_at_10")[ALS_STEPS] for split in ("val", "test"))
        seconds = ours.result["seconds"]["train"] if part == "fit" else test - val
        own.append(
            Side(seconds, ours.megabytes, f"{ours.result['metrics']['test/ndcg_at_10']:.3f}")
        )
    return Comparison(median_side(theirs), median_side(own), "test NDCG@10")
