"""A run's parameters and tags in MLflow. A parameter cannot change, and a tag can."""

from contextlib import suppress
from typing import Any

from raytrain.data import corrections
from raytrain.runs.attempt import AttemptStatus
from raytrain.runs.journal import memory_changes
from raytrain.runs.run import RunDir, derivation
from raytrain.search.ranking import best_run_of
from raytrain.search.record import Search, search_of
from raytrain.settings import registry
from raytrain.storage.local import OutsideError
from raytrain.tracking.description import pruned

FIRST = ("train.epochs", "train.steps", "data.path")
"""Settings that may change, whose first values are parameters too."""
UNUSED = {
    **dict.fromkeys(("data.train_files", "data.val_files", "data.test_files"), ""),
    **dict.fromkeys(("train.loaders", "train.shard_cache_gb", "raytrain.reason"), "none"),
    "train.activation_checkpointing": "false",
    "train.strategy": "ddp",
}
"""A run's page shows every tag. So these come only once they have had another value."""


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return "none" if value is None else str(value)


def _search_tags(search: Search) -> dict[str, str]:
    spec, winner = search.spec, best_run_of(search.run)
    facts = {
        **{"method": spec.method, "scheduler": spec.scheduler, "objective": spec.objective},
        **{"points": spec.points, "seconds": spec.seconds, "seeds": list(spec.seeds)},
        "winner": None if winner is search.run else winner.name,
    }
    return {f"search.{name}": _text(value) for name, value in facts.items()}


def _first_workers(run: RunDir) -> dict[str, str]:
    """A cluster may give an elastic run's attempt another number, until it has begun."""
    first = run.attempts()[0].state()
    return {"workers": str(first.workers)} if first.ended or not first.elastic else {}


def params_and_tags(
    run: RunDir, state: AttemptStatus, stored: Any
) -> tuple[dict[str, str], dict[str, str]]:
    """`stored` is the `RunData` that MLflow has so far."""
    identity, progress = run.identity, run.run_progress()
    params = {key: _text(value) for key, value in run.settings().items()}
    changing = [*identity.resumable, "train.compile"]  # which older runs do not list
    tags = {  # in the order of a run's page
        **identity.tags,
        "raytrain.status": "pruned" if pruned(run, state) else state.status,
        "raytrain.reason": _text(state.reason)[:4000],
        "best_step": _text(progress and progress.best_step),
        "workers": str(state.workers),
        "device": state.device,
        "threads": str(state.threads),
        **{f"examples.{split}": str(size) for split, size in identity.examples.items()},
        "data.fingerprint": identity.fingerprint,
        **{key: params.pop(key) for key in changing if key in params},
        **identity.provenance,
        "raytrain.path": str(run.folder.path),
    }
    first = {key: _text(value) for key, value in run.first_settings().items()}
    for key, unused in UNUSED.items():
        if tags.get(key) == unused == first.get(key, unused) and key not in stored.tags:
            del tags[key]
    facts = {f"protocol.{name}": text for name, text in identity.protocol.items()}
    facts["data.synthetic"] = str(identity.synthetic).lower()
    if corrections.KEY in tags:
        facts[corrections.KEY] = tags.pop(corrections.KEY)
    facts |= {key: first[key] for key in FIRST if key in first} | _first_workers(run)
    tags |= identity.tags
    if source := identity.source:
        tags["raytrain.source"] = f"{derivation(source['step'])} of {source['run']}"
    if changes := memory_changes(run.folder):
        told = map("after step {step}: {setting} {from}→{to}".format_map, changes)
        tags["raytrain.out_of_memory"] = "; ".join(told)[-4000:]
    if registry.is_file(file := params.get("task", "")):  # a resume may take it from another path
        tags["task.file"] = file
        with suppress(OutsideError):  # the upload says so
            tags["code.file"] = "→".join(run.code_digests())
        params["task"] = stored.params.get("task", file)
    if search := search_of(run):
        tags |= _search_tags(search)
        searched = {key: str(each) for key, each in search.spec.space.items()}
        params = {key: _text(value) for key, value in search.spec.fixed.items()} | searched
        tags = {key: value for key, value in tags.items() if key not in params}
    return {key: x for key, x in facts.items() if key not in stored.params} | params, tags
