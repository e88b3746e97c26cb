"""A run's summary: the JSON of `submit`, `resume` and `show`."""

from typing import Any

from raytrain.runs.journal import METRICS, Tail, metrics_of
from raytrain.runs.run import Run, Standing


def _final_metrics(records: list[dict[str, Any]], steps: int, best: int | None) -> dict[str, float]:
    """The latest of training, the validation of the best checkpoint, and the test at the end."""
    scored = {key[4:] for record in records for key in record if key.startswith("val/")}
    latest = {f"train/{name}" for name in ("loss", *scored)}
    return {
        key: value
        for record in sorted(records, key=lambda record: record["step"])
        for key, value in metrics_of(record).items()
        if (key in latest and record["step"] <= steps)
        or (key.startswith("val/") and record["step"] == best)
        or (key.startswith(("val_averaged/", "test/")) and record["step"] == steps)
    }


def summarise(run: Run) -> dict[str, Any]:
    states = [attempt.state() for attempt in run.attempts()]
    state = states[-1]
    standing = run.standing() or Standing()
    records = Tail(run.folder, METRICS).read()
    steps = standing.step
    if state.status not in ("finished", "stopped"):
        steps = max([steps, *(record["step"] for record in records)])

    tracking = run.folder.read_json("tracking.json") or {}
    done = {"examples": standing.examples}
    if unit := run.identity.loss_unit:
        done[unit] = standing.items
    return {
        "run": run.name,
        "task": run.identity.task,
        "status": state.status,
        "reason": state.reason,
        "workers": state.workers,
        "steps": steps,
        "best_step": standing.best_step,
        "averaged_steps": sorted(standing.averaged),
        "metrics": _final_metrics(records, steps, standing.best_step),
        "protocol": dict(run.identity.protocol),
        "synthetic": run.identity.synthetic,
        "examples": dict(run.identity.examples),
        "seconds": {
            "first_step": state.first_step_s,
            "train": round(standing.train_s, 3),
            "evaluate": round(standing.evaluate_s, 3),
            "total": round(sum(each.heartbeat - each.started for each in states), 3),
        },
        "throughput": {
            f"{name}_per_s": round(count / standing.train_s, 1) if standing.train_s else None
            for name, count in done.items()
        },
        "created": run.identity.created,
        "experiment": run.identity.experiment,
        "tags": dict(run.identity.tags),
        "path": str(run.folder.path),
        "mlflow_run_id": tracking.get("run_id"),
    }
