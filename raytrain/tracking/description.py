"""A run's description in MLflow: its result and the command that reruns it, in Markdown."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain.runs.attempt import COMMAND_KILLED, AttemptStatus
from raytrain.runs.run import RunDir, derivation
from raytrain.search.ranking import best_run_of, describe
from raytrain.search.record import CUT, parent_of, search_of
from raytrain.storage.paths import home
from raytrain.tracking.client import legal_text

TAG = "mlflow.note.content"
BEGIN, END = "<!-- raytrain rewrites the text from here -->", "<!-- to here -->"
SYNTHETIC = "The scores are on synthetic data: the built-in sample."
MOST = 5000
"""Characters that any store takes in a tag."""
_MARKUP = re.compile(r"(?<=www)\.|(?<![^\W_])[_-]|[_-](?![^\W_])|[^\w ,./=()-]", re.IGNORECASE)


def text(value: object, limit: int = 200) -> str:
    """Return Markdown that shows a value as it is, within a line.

    MLflow's renderer takes HTML, and makes links of bare addresses, which backslashes do not stop.
    """
    line = " ".join(legal_text(str(value)).split())
    line = line if len(line) <= limit else f"{line[:limit]}…"
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line)


def pruned(run: RunDir, state: AttemptStatus) -> bool:
    """Whether ASHA ended the trial. Its process may have been killed before it could say so."""
    if not run.identity.parent or state.status not in ("stopped", "failed"):
        return False
    if state.reason != COMMAND_KILLED:
        return (state.reason or "").startswith(CUT.reason.removesuffix("."))
    search = (parent := parent_of(run)) and search_of(parent)
    return bool(search and search.ending(run.name) == CUT)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _number(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value


def _reason(reason: str) -> str:
    """Of a traceback, the first and last lines. The tag `raytrain.reason` has the rest."""
    first, *rest = reason.strip().splitlines() or [""]
    return f"Reason: {text(first, 300)}" + "".join(f" … {text(last, 300)}" for last in rest[-1:])


def _scores(metrics: Mapping[str, float], monitor: str) -> str:
    """The metric that picks the best checkpoint, on each split."""
    name = monitor.removeprefix("val/")
    keys = (f"{split}/{name}" for split in ("val", "val_averaged", "test"))
    return ", ".join(f"{text(key)} **{metrics[key]:.4g}**" for key in keys if key in metrics)


def _run_result(run: RunDir, summary: dict[str, Any], state: AttemptStatus) -> Iterator[str]:
    steps, workers = _count(summary["steps"], "step"), _count(state.workers, "worker")
    if pruned(run, state):
        yield f"**Pruned** by ASHA after {steps}, since other trials scored better."
    else:
        yield f"**{state.status.capitalize()}** after {steps} on {workers}."
        if state.reason:
            yield _reason(state.reason)
    monitor = str(run.settings().get("train.monitor") or "val/loss")
    if scores := _scores(summary["metrics"], monitor):
        mean = ", ".join(map(str, summary["averaged_steps"][:20]))
        best = f"Best at step {summary['best_step']}" if summary["best_step"] else "At the end"
        yield f"{best}{f', with the mean of steps {mean} tested' if mean else ''}: {scores}."


def _search_result(summary: dict[str, Any], state: AttemptStatus) -> Iterator[str]:
    trials = summary["trials"]
    cut = sum(each["reason"] == CUT.reason for each in trials)
    failed = sum(each["status"] == "failed" for each in trials)
    some = ", ".join(f"{n:,} {how}" for n, how in ((cut, "pruned"), (failed, "failed")) if n)
    yield f"**{state.status.capitalize()}** after {_count(len(trials), 'trial')}" + (
        f" ({some})." if some else "."
    )
    if state.reason:
        yield _reason(state.reason)
    if best := summary["best"]:
        values = ", ".join(f"{key}={_number(value)}" for key, value in best["params"].items())
        scores = _scores(best["metrics"], summary["objective"])
        yield f"The best is {text(best['run'])}, with {text(values, 300)}: {scores}."


def _command(run: RunDir) -> str:
    path = run.folder.path
    reference = run.name if path.parent == home() / "runs" else str(path)
    one_line = re.sub(r"[^\S ]", "?", legal_text(reference))
    return f"```\nraytrain rerun {shlex.quote(one_line)}\n```"


def _own_part(run: RunDir, state: AttemptStatus) -> str:
    searching = run.identity.kind == "search"
    if not state.ended:
        result = [f"**{state.status.capitalize()}**."]
    elif searching:
        result = list(_search_result(describe(run), state))
    else:
        result = list(_run_result(run, describe(run), state))
    if source := run.identity.source:
        result.append(f"A {derivation(source['step'])} of {text(source['run'])}.")
    result += [SYNTHETIC] * run.identity.synthetic
    if searching and best_run_of(run) is run:
        return "\n\n".join([BEGIN, " ".join(result), END])
    # One paragraph, since the page folds away all but the first lines.
    result.append(f"To train {'the best' if searching else 'it'} again:")
    return "\n\n".join([BEGIN, " ".join(result), _command(run), END])


def of_model(model_id: str, unservable: str | None) -> str:
    if unservable:
        return f"It has the weights and their scores, and cannot be served. {text(unservable, 400)}"
    command = f"mlflow models serve -m models:/{model_id} --env-manager local"
    return f"To serve it, with `MLFLOW_TRACKING_URI` set to this store:\n\n```\n{command}\n```"


def description(run: RunDir, state: AttemptStatus, stored: str) -> str:
    """What a user has written around raytrain's part stays, also if that leaves it no room."""
    before, begin, rest = stored.partition(BEGIN)
    own = _own_part(run, state)
    if begin and END in rest:
        around = before, rest.rpartition(END)[2]
    else:
        theirs = stored.replace(BEGIN, "").removeprefix(SYNTHETIC).strip()
        around = f"{theirs}\n\n" if theirs else "", ""
    whole = own.join(around)
    return whole if len(whole) <= MOST else "".join(around)
