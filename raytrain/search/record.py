"""A search's folder: a run folder with sampled points and decisions in place of checkpoints."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from raytrain.errors import RaytrainError
from raytrain.runs.run import RunDir
from raytrain.search.space import Dimension, Params
from raytrain.storage.local import to_json

SPEC = "search.json"
BEST = "reports/best.yaml"
MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Spec:
    """The contents of search.json. A resume may raise the two limits, and changes nothing else."""

    fixed: Params
    space: dict[str, Dimension]
    source: str
    method: str
    scheduler: str
    points: int
    seconds: float | None
    seeds: tuple[int, ...]
    interval: int
    """Validations before ASHA's first decision, or in one of PBT's generations."""
    objective: str
    mode: Literal["min", "max"]
    workers: int
    parallel: int | None
    test_all: bool

    def encoded(self) -> bytes:
        return to_json(asdict(self))

    @property
    def total(self) -> int:
        """The number of trials, or 0 if in effect only the time limits them."""
        endless = self.seconds and self.points == MAX_TRIALS // len(self.seeds)
        return 0 if endless else self.points * len(self.seeds)

    def cost(self, score: float) -> float:
        return score if self.mode == "min" else -score


class Trial(NamedTuple):
    name: str
    point: int
    seed: int


class Ending(NamedTuple):
    """Why a trial that did not finish gets no further job."""

    status: Literal["stopped", "failed"]
    reason: str


CUT = Ending("stopped", "Stopped by ASHA.")


class Search:
    def __init__(self, run: RunDir) -> None:
        self.run, self.folder = run, run.folder
        try:
            stored = self.folder.read_json(SPEC)
            space = {
                k: Dimension(d["kind"], tuple(d["values"])) for k, d in stored["space"].items()
            }
            self.spec = Spec(**stored | {"space": space, "seeds": tuple(stored["seeds"])})
        except (TypeError, KeyError):
            raise RaytrainError(f"{self.folder.path / SPEC} is missing or damaged.") from None
        self._read: dict[str, list[dict[str, Any]]] = {"points": [], "generations": []}

    def _numbered(self, kind: str) -> list[dict[str, Any]]:
        """These files count from 1 and never change, so each is read once."""
        known = self._read[kind]
        while (found := self.folder.read_json(f"{kind}/{len(known) + 1:03d}.json")) is not None:
            known.append(found)
        return known

    def _add(self, kind: str, contents: dict[str, Any]) -> None:
        self.folder.write(f"{kind}/{len(self._numbered(kind)) + 1:03d}.json", to_json(contents))

    def points(self) -> list[Params]:
        """Return the points that have been drawn."""
        return list(self._numbered("points"))

    def add_point(self, params: Params) -> None:
        self._add("points", params)

    def trials(self) -> Iterator[Trial]:
        seeds = self.spec.seeds
        for point in range(1, len(self.points()) + 1):
            for seed in seeds:
                suffix = f"-s{seed}" if len(seeds) > 1 else ""
                yield Trial(f"{self.run.name}-{point:03d}{suffix}", point, seed)

    def open(self, name: str) -> RunDir | None:
        """Return a trial's run, which lies beside the search, or None if it has not begun."""
        folder = self.folder.beside(name)
        run = RunDir(folder.path) if folder.exists("run.json") else None
        return run if run and run.identity.parent == self.run.identity.id else None

    def runs(self) -> list[RunDir]:
        return [run for trial in self.trials() if (run := self.open(trial.name))]

    def params(self, trial: Trial) -> Params:
        """Return the searched values that a trial has now."""
        changes = self.changes(trial.name)
        return changes[-1]["params"] if changes else self.points()[trial.point - 1]

    def settings(self, trial: Trial) -> Params:
        return {"seed": trial.seed, **self.spec.fixed, **self.params(trial)}

    def generations(self) -> list[dict[str, Any]]:
        """Return PBT's decisions: for each generation, the `step`, `from` and `params` by trial."""
        return list(self._numbered("generations"))

    def add_generation(self, changes: dict[str, Any]) -> None:
        self._add("generations", changes)

    def changes(self, name: str) -> list[dict[str, Any]]:
        return [each[name] for each in self.generations() if name in each]

    def ending(self, name: str) -> Ending | None:
        stored = self.folder.read_json(f"endings/{name}.json")
        return Ending(*stored) if stored else None

    def end(self, name: str, ending: Ending) -> None:
        if not self.ending(name):
            self.folder.write(f"endings/{name}.json", to_json(ending))

    def reopen(self, name: str) -> None:
        (self.folder / f"endings/{name}.json").remove()

    def winner(self) -> int | None:
        """Return the chosen point. It is recorded before its test, which so cannot change it."""
        point: int | None = self.folder.read_json("winner.json")
        return point

    def choose(self, point: int | None) -> None:
        self.folder.write("winner.json", to_json(point))

    def seconds_left(self) -> float | None:
        """The limit covers all the commands that have run the search."""
        if self.spec.seconds is None:
            return None
        states = (attempt.state() for attempt in self.run.attempts())
        return self.spec.seconds - sum(state.heartbeat - state.started for state in states)


def search_of(run: RunDir) -> Search | None:
    """Return the search that a run is, if it is one."""
    return Search(run) if run.identity.kind == "search" else None


def trials_of(run: RunDir) -> list[RunDir]:
    """Return a search's trials that have begun. Any other run has none."""
    return search.runs() if (search := search_of(run)) else []


def parent_of(run: RunDir) -> RunDir | None:
    """Return the search that a run is a trial of, if that is still there."""
    name = run.identity.tags.get("search") if run.identity.parent else None
    if not name or not run.folder.beside(name).exists("run.json"):
        return None
    parent = RunDir(run.folder.path.with_name(name))
    return parent if parent.identity.id == run.identity.parent else None
