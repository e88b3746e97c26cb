"""A run's folder: its metadata, config, code, progress and attempts."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from raytrain.config import Config
from raytrain.errors import RaytrainError, UsageError
from raytrain.runs.attempt import Attempt, AttemptStatus
from raytrain.runs.checkpoints import Checkpoint, checkpoints, stored
from raytrain.runs.journal import EVENTS, METRICS, SYSTEM
from raytrain.settings import project, registry
from raytrain.settings.project import Code, digest
from raytrain.settings.resolve import dump, parse_yaml
from raytrain.storage.local import to_json
from raytrain.storage.s3_folder import folder_at
from raytrain.task import AnyTask, Assets

FORMAT = 2
INSTALLED = "code.installed"
"""In a run's provenance: a digest of the task's code that the run has no copy of."""
EARLIER_CODE = "earlier-code.json"
SECRET, SECRET_VARIABLE = "secret.seed", "RAYTRAIN_SECRET_SEED"
FIRST_CONFIG = "attempts/0001/config.yaml"
PARAMETER_ORDER = "parameter-order.json"
"""For a format 1 checkpoint whose code was replaced: the names that go with its optimizer state."""


class Source(TypedDict):
    """The run that another is a rerun or a fork of."""

    run: str
    id: str
    step: int | None
    """After which it was forked. A rerun has none."""


def derivation(step: int | None) -> str:
    return "rerun" if step is None else f"fork after step {step:,}"


@dataclass(frozen=True)
class RunMetadata:
    """The contents of run.json, which never change."""

    id: str
    task: str
    experiment: str
    created: float
    tags: Mapping[str, str]
    fingerprint: str
    examples: Mapping[str, int]
    synthetic: bool
    provenance: Mapping[str, str]
    resumable: list[str]
    """The settings that may change, which MLflow therefore gets as tags."""
    steps_per_epoch: int | None = None
    protocol: Mapping[str, str] = field(default_factory=dict)
    loss_unit: str | None = None
    kind: str = "run"
    """Or "search", which trains nothing itself."""
    parent: str | None = None
    """The id of the search that this run is a trial of. Its name is the tag `search`."""
    source: Source | None = None


@dataclass(frozen=True)
class RunProgress:
    """The contents of progress.json: how far the run had come at its last checkpoint."""

    step: int = 0
    best_step: int | None = None
    examples: int = 0
    train_s: float = 0.0
    evaluate_s: float = 0.0
    items: int = 0
    averaged: Sequence[int] = ()
    """The steps whose mean was tested, if it was not the best step alone."""
    concluded: bool = True
    """False until the journal's final scores are those of these weights."""


class RunDir:
    def __init__(self, path: Path) -> None:
        self.folder = folder_at(path)
        self.name = path.name
        recorded = self.folder.read_json("run.json")
        if not isinstance(recorded, dict) or not isinstance(recorded.get("format"), int):
            raise UsageError(f"{path} is not a run folder: it has no run.json with a format.")
        self.format = version = recorded.pop("format")
        if version > FORMAT:
            raise UsageError(
                f"{self.name} has format {version}, and this raytrain reads up to {FORMAT}. "
                "Upgrade raytrain to open it."
            )
        try:
            self.identity = RunMetadata(**recorded)
        except TypeError as error:
            raise RaytrainError(f"{path / 'run.json'} is damaged: {error}.") from None

    @classmethod
    def create(
        cls,
        path: Path,
        identity: RunMetadata,
        config: Config,
        assets: Assets,
        state: AttemptStatus,
        more: Mapping[str, bytes] | None = None,
    ) -> "RunDir":
        """Create the folder, already owned by the caller as attempt 1."""
        files = {
            "run.json": to_json({"format": FORMAT, **asdict(identity)}),
            **dict.fromkeys(("config.yaml", FIRST_CONFIG), dump(config).encode()),
            METRICS: b"",
            "attempts/0001/status.json": to_json(asdict(state)),
            **{f"assets/{name}": data for name, data in assets.items()},
            **(more or {}),
        }
        if not folder_at(path).create(files):
            raise name_in_use(path.name)
        return cls(path)

    def settings(self, file: str = "config.yaml") -> dict[str, Any]:
        """Return the recorded config as dotted keys and text."""
        text = self.folder.read(file).decode(errors="replace")
        return parse_yaml(text, str(self.folder.path / file), quick=True)

    def first_settings(self) -> dict[str, Any]:
        """Return those of the first attempt, or none if an earlier release has replaced them."""
        if self.folder.exists(FIRST_CONFIG):
            return self.settings(FIRST_CONFIG)
        return self.settings() if len(self.attempts()) == 1 else {}

    def code(self) -> Code:
        """Return the run's own copy of a task's project. An installed task has none."""
        return project.stored(self.folder / "code")

    def task(self, changes: Mapping[str, Any] | None = None) -> AnyTask:
        """Return the run's task, as recorded but for these changes."""
        settings = self.settings()
        task = registry.as_recorded(registry.load(str(settings.get("task")), self.code()), settings)
        return registry.amend(task, changes) if changes else task

    def code_digests(self) -> list[str]:
        """Name each version of its file that the run has trained with. No code is run."""
        code = self.code()
        return [*(self.folder.read_json(EARLIER_CODE) or []), digest(code)] if code else []

    def record_code(self, code: Code) -> None:
        progress, digests = self.run_progress(), self.code_digests()
        if progress and progress.step and digests and digests[-1] != digest(code):
            self.folder.write(EARLIER_CODE, to_json(digests))
        before = self.code()
        # The manifest comes last, and so never names a file that is not there.
        for name in sorted(code, key=project.MANIFEST.__eq__):
            if code[name] != before.get(name):
                self.folder.write(f"code/{name}", code[name])
        for name in sorted(before.keys() - code.keys(), key=project.MANIFEST.__ne__):
            (self.folder / f"code/{name}").remove()

    def secret(self) -> bytes:
        """Return the seed of what nobody may predict. The first call makes it."""
        if not self.folder.exists(SECRET):
            given = os.environ.get(SECRET_VARIABLE)
            made = hashlib.sha256(os.fsencode(given)).digest() if given else os.urandom(32)
            self.folder.write(SECRET, made)
            if self.folder.on_disk:
                self.folder.place(SECRET).chmod(0o600)
        return self.folder.read(SECRET)

    def record_config(self, config: Config) -> None:
        self.folder.write("config.yaml", dump(config).encode())

    def assets(self) -> Assets:
        folder = self.folder / "assets"
        return {name: folder.read(name) for name in folder.names()}

    def run_progress(self) -> RunProgress | None:
        """Return None before the first checkpoint."""
        recorded = self.folder.read_json("progress.json")
        return RunProgress(**recorded) if recorded else None

    def best(self) -> Checkpoint | None:
        """Return the weights that were tested, or else the best or the last so far."""
        progress, found = self.run_progress(), checkpoints(self.folder)
        if not progress or not found:
            return None
        return stored(self.folder, progress.averaged or [progress.best_step or found[0].step])

    def record_progress(self, progress: RunProgress) -> None:
        self.folder.write("progress.json", to_json(asdict(progress)))

    def attempts(self) -> list[Attempt]:
        numbers = sorted(int(name) for name in (self.folder / "attempts").names() if name.isdigit())
        return [Attempt(self.folder, number) for number in numbers or [1]]

    def latest(self) -> tuple[Attempt, AttemptStatus]:
        """Return the last attempt and its state, even if one gives way to the next meanwhile."""
        attempt = self.attempts()[-1]
        while (state := attempt.state()).ended and attempt.next().folder.exists():
            attempt = attempt.next()
        return attempt, state

    def state(self) -> AttemptStatus:
        return self.latest()[1]

    def require_ended(self) -> Attempt:
        """Return the last attempt, or refuse if a command is still writing the run."""
        last, state = self.latest()
        if not state.ended:
            raise UsageError(
                f"{self.name} is running (process {state.pid} on {state.machine.split()[0]}). "
                f"Stop it first: raytrain stop {self.name}"
            )
        return last

    def take_over(self, last: Attempt, state: AttemptStatus) -> Attempt:
        """Become the run's one writer, provided that nothing has happened since `last`."""
        attempt = last.next()
        if not attempt.claim(state):
            raise UsageError(f"Another command has just taken {self.name} over.")
        if self.format < FORMAT:  # or an earlier release would misread what is added now
            self.folder.write("run.json", to_json({"format": FORMAT, **asdict(self.identity)}))
            self.format = FORMAT
        for name in (METRICS, EVENTS, SYSTEM):
            self.folder.drop_torn_line(name)
        return attempt


def code_files(code: Code) -> dict[str, bytes]:
    return {f"code/{name}": source for name, source in code.items()}


def name_in_use(name: str) -> UsageError:
    return UsageError(
        f"A run named {name} exists. Choose another --name, or resume it: raytrain resume {name}"
    )
