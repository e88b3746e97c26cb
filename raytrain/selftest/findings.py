"""The faults that `raytrain check` explains: which promises each breaks, and its remedy."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.errors import RaytrainError
from raytrain.task import AnyTask, Assets

RANKS = 2
MOST_SCORED = 50
Kind = Literal["generator", "state", "neighbours", "network"]
PINNED = (
    "That is no fault: train.micro_batches pins it. Its default is the number of workers, so set "
    "it to compare worker counts."
)
STATE_REMEDY = (
    "A resumed run starts without it, and each worker has its own. Keep it in a buffer of the "
    "model (register_buffer), or change it in `after_step` and return it from the task's "
    "`state_dict`, for `load_state_dict` to take back."
)
BUILDING_REMEDY = (
    "Seed any generator that it makes or uses, as in np.random.default_rng(self.config.data.seed), "
    "and sort what comes from a set or from listing a folder."
)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    promises: tuple[str, ...]
    why: str
    remedy: str


@dataclass
class Diagnosis:
    given: dict[str, Any]
    """All the user's settings. `typed` names those of the command line, and not of a file."""
    typed: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """With these, and those that are given, a run is short."""
    recorded: dict[str, Any] = field(default_factory=dict)
    """The config, with what follows from the data."""
    assets: Assets = field(default_factory=dict)
    digests: dict[str, object] = field(default_factory=dict)
    steps: int = 0
    prepare_s: float = 0.0
    most_scored: int | None = MOST_SCORED
    findings: list[Finding] = field(default_factory=list)
    suspects: str = ""
    """What changes in training and is not checkpointed, but was not seen to matter."""
    unsaved: str = ""
    """Those of them that are the task's own, and go on changing after step 1."""
    warning: str | None = None
    """The engine's, about buffers."""
    notes: list[str] = field(default_factory=list)
    error: RaytrainError | None = None

    @property
    def repeats(self) -> bool:
        return all(each.kind != "generator" for each in self.findings)


def _is_torch(task: AnyTask) -> bool:
    from raytrain.simple import TorchTask

    return isinstance(task, TorchTask)


def unseeded(task: AnyTask, what: str, *, in_data: bool = False, names: str = "") -> Finding:
    """`names` are those of the generators that were found to move."""
    if _is_torch(task):
        remedy = (
            "Draw from the global generator of torch, NumPy or Python, as in torch.rand, "
            "np.random.rand or random.random. raytrain seeds those there."
        )
    elif in_data:
        remedy = "Draw only from `seeds`, as in np.random.default_rng(seeds[i]) for example i."
    else:
        remedy = "Draw from torch's global generator, as in torch.rand, which raytrain seeds there."
    source = f"{names}, a generator" if names else "a generator, or a clock,"
    why = f"{what}. It draws from {source} that is not seeded by the position in training."
    return Finding("generator", ("workers", "crash"), why, remedy)


def unrepeatable(what: str) -> Finding:
    why = (
        f"{what} in another process, so workers disagree, and so does a resumed run. It follows a "
        "generator that is not seeded, or the order of a set."
    )
    return Finding("generator", ("workers", "crash"), why, BUILDING_REMEDY)


def lost_state(names: str, evidence: str, promises: tuple[str, ...] = ("crash",)) -> Finding:
    why = f"State outside the model changes in training and is not checkpointed: {names}."
    return Finding("state", promises, f"{why} {evidence}".strip(), STATE_REMEDY)


def network_needs_data(task: AnyTask, evidence: str) -> Finding:
    method, source, remedy = (
        ("network()", "dataset()", "Return that from `learn(train)`, and read it from self.facts.")
        if _is_torch(task)
        else ("The model", "`prepare` or `open`", "Build it from the config and the assets alone.")
    )
    why = (
        f"{method} needs what {source} set. `predict` and an export build the model without the "
        f"data, so the run's folder does not hold all of it. {evidence}"
    )
    return Finding("network", ("record",), why, remedy)
