"""A run's summary: the JSON of `submit`, `resume` and `show`."""

import re
from collections.abc import Iterator
from typing import Any

from raytrain.runs.journal import FINAL, METRICS, Record, all_metrics_of, by_finiteness, parse
from raytrain.runs.run import RunDir, RunProgress

_STEP = re.compile(rb'"step": ?(\d+)')


def _lines_with(journal: bytes, text: bytes) -> Iterator[Record]:
    """Yield the records that have this text, last first. Parsing all would take far longer."""
    end = len(journal)
    while (found := journal.rfind(text, 0, end)) >= 0:
        end = journal.rfind(b"\n", 0, found) + 1
        if record := parse(journal[end : journal.index(b"\n", found)]):
            yield record


def _at(journal: bytes, step: int | None, kinds: tuple[str, ...]) -> dict[str, float]:
    records = reversed(list(_lines_with(journal, f'{{"step": {step},'.encode())))
    return {
        k: x for each in records for k, x in all_metrics_of(each).items() if k.startswith(kinds)
    }


def _final_metrics(journal: bytes, steps: int, progress: RunProgress) -> dict[str, float]:
    """The latest of training, the validation of the best checkpoint, and the test at the end."""
    scores = _at(journal, progress.best_step, ("val/",))
    wanted = {"train/loss", "train/epsilon", *(key.replace("val/", "train/", 1) for key in scores)}
    trained = (each for each in _lines_with(journal, b'"train/loss"') if each["step"] <= steps)
    latest = {k: x for k, x in all_metrics_of(next(trained, {})).items() if k in wanted}
    return latest | scores | (_at(journal, progress.step, FINAL) if progress.concluded else {})


def outline(run: str, task: str, status: str, reason: str | None, created: float) -> dict[str, Any]:
    """Return the summary of a run that has no folder yet, with the contract's keys."""
    return {
        **{"run": run, "task": task, "status": status, "reason": reason},
        **{"workers": None, "steps": 0, "best_step": None, "averaged_steps": []},
        **{"metrics": {}, "not_finite": {}, "protocol": {}, "synthetic": None, "examples": {}},
        "seconds": {"first_step": None, "train": 0, "evaluate": 0, "total": 0},
        **{"throughput": {}, "created": created, "experiment": None, "tags": {}},
        **{"source": None, "path": None, "mlflow_run_id": None},
    }


def summarise(run: RunDir) -> dict[str, Any]:
    states = [attempt.state() for attempt in run.attempts()]
    state = states[-1]
    progress = run.run_progress() or RunProgress()
    journal = run.folder.read(METRICS)
    journal = journal[: journal.rfind(b"\n") + 1]
    steps = progress.step
    if state.status not in ("finished", "stopped"):
        steps = max([steps, *map(int, _STEP.findall(journal))])
    metrics, not_finite = by_finiteness(_final_metrics(journal, steps, progress))

    tracking = run.folder.read_json("tracking.json") or {}
    done = {"examples": progress.examples}
    if unit := run.identity.loss_unit:
        done[unit] = progress.items
    return {
        "run": run.name,
        "task": run.identity.task,
        "status": state.status,
        "reason": state.reason,
        "workers": state.workers,
        "steps": steps,
        "best_step": progress.best_step,
        "averaged_steps": sorted(progress.averaged),
        "metrics": metrics,
        "not_finite": not_finite,
        "protocol": dict(run.identity.protocol),
        "synthetic": run.identity.synthetic,
        "examples": dict(run.identity.examples),
        "seconds": {
            "first_step": state.first_step_s,
            "train": round(progress.train_s, 3),
            "evaluate": round(progress.evaluate_s, 3),
            "total": round(sum(each.heartbeat - each.started for each in states), 3),
        },
        "throughput": {
            f"{name}_per_s": round(count / progress.train_s, 1) if progress.train_s else None
            for name, count in done.items()
        },
        "created": run.identity.created,
        "experiment": run.identity.experiment,
        "tags": dict(run.identity.tags),
        "source": run.identity.source,
        "path": str(run.folder.path),
        "mlflow_run_id": tracking.get("run_id"),
    }
