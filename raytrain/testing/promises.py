"""The tests of the four promises."""

import inspect
import itertools
import shlex
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from raytrain.system import optional
from raytrain.testing.commands import FORKS, PRELOAD, Commands
from raytrain.testing.recorded import COMMON, Recorded
from raytrain.tracking.store import connect, sqlite_uri


@dataclass(frozen=True)
class Case:
    task: str
    settings: str = ""
    no_dropout: str | None = None
    learns: str | None = None


def _assert_close(ours: Any, theirs: Any, where: str) -> None:
    """Like `pytest.approx`, which does not look into nested lists."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for one, other in zip(ours, theirs, strict=True):
            _assert_close(one, other, where)
    else:
        assert ours == pytest.approx(theirs, abs=1e-9), where


def _assert_same_training(one: Recorded, other: Recorded) -> None:
    ours, theirs = one.curves(), other.curves()
    assert ours.keys() == theirs.keys()
    for key, points in ours.items():
        assert theirs[key] == pytest.approx(points, abs=1e-9), key
    weights = [each.last().load() for each in (one, other)]
    torch.testing.assert_close(weights[0], weights[1], atol=1e-7, rtol=0)


class Promises:
    """Subclass it under a name that starts with Test. Paths count from that subclass's file."""

    task: ClassVar[str]
    """A task's name or file."""
    settings: ClassVar[str] = ""
    """KEY=VALUE settings of a small job, with dropout on and with few test examples.

    It runs on the CPU, unless these have `train.device=cuda train.deterministic=true`.
    """
    no_dropout: ClassVar[str | None] = None
    """Settings that turn torch's dropout and BatchNorm off. None skips the test that needs them.

    "" says that nothing depends on the micro-batches, as with `raytrain.nn.Dropout`. Worker counts
    must then agree without `train.micro_batches`.
    """
    learns: ClassVar[str | None] = None
    """Settings with which the validation loss must fall by half. None skips that test."""
    preload: ClassVar[Sequence[str]] = PRELOAD
    """Modules that are imported once, for all commands."""

    @pytest.fixture
    def case(self) -> Case:
        """Override it with a parametrised fixture, to test several tasks or settings."""
        return Case(self.task, self.settings, self.no_dropout, self.learns)

    @pytest.fixture
    def job(self, case: Case) -> str:
        return f"submit task={shlex.quote(case.task)} {COMMON} {case.settings}"

    @pytest.fixture
    def folder(self) -> Path:
        """Where the commands run."""
        return Path(inspect.getfile(type(self))).parent

    @pytest.fixture
    def commands(self, tmp_path: Path, folder: Path) -> Iterator[Commands]:
        if self.preload:
            FORKS.set_forkserver_preload(list(self.preload))
        (home := tmp_path / "raytrain").mkdir()
        with closing(Commands(home, folder)) as commands:
            yield commands

    @pytest.fixture
    def blank_store(self, tmp_path: Path) -> Path:
        """An MLflow database without runs. Override it to share one, as making it takes seconds."""
        if optional.installed("mlflow"):
            connect(sqlite_uri(tmp_path / "blank.db"))
        return tmp_path / "blank.db"

    def test_the_task_learns(self, commands: Commands, job: str, case: Case) -> None:
        if case.learns is None:
            pytest.skip("set `learns`")
        commands.run(f"{job} {case.learns} train.eval_every=2 --name run")
        losses = list(Recorded(commands, "run").curves()["val/loss"].values())
        assert min(losses) < losses[0] / 2

    def test_1_the_worker_count_changes_nothing(
        self, commands: Commands, job: str, case: Case
    ) -> None:
        pinned = "" if case.no_dropout == "" else "train.micro_batches=3"
        for ranks in (1, 2, 3):
            commands.run(f"{job} {pinned} train.steps=30 --name on{ranks}", ranks)
        one, two, three = (Recorded(commands, f"on{ranks}").losses() for ranks in (1, 2, 3))
        assert list(one) == list(range(1, 31))
        assert two == pytest.approx(one, abs=1e-4)
        assert three == pytest.approx(one, abs=1e-4)

    def test_1_nor_anything_else_in_float64_with_idle_workers(
        self, commands: Commands, job: str
    ) -> None:
        line = f"{job} train.precision=fp64 train.batch_size=2 train.micro_batches=2 train.steps=16"
        for ranks in (1, 3):
            commands.run(f"{line} --name on{ranks}", ranks)
        _assert_same_training(Recorded(commands, "on1"), Recorded(commands, "on3"))

    def test_1_without_dropout_the_slicing_changes_nothing(
        self, commands: Commands, job: str, case: Case
    ) -> None:
        if case.no_dropout is None:
            pytest.skip("set `no_dropout`")
        line = f"{job} {case.no_dropout} train.precision=fp64 train.steps=12"
        commands.run(f"{line} --name one")
        commands.run(f"{line} train.micro_batches=5 --name five", 2)
        _assert_same_training(Recorded(commands, "one"), Recorded(commands, "five"))

    def test_2_and_4_a_crash_changes_nothing_and_the_record_is_true(
        self, commands: Commands, job: str, blank_store: Path
    ) -> None:
        store = None
        if optional.installed("mlflow"):  # or else the run's folder is its only record
            shutil.copy(blank_store, file := commands.home / "mlflow.db")
            store = connect(sqlite_uri(file))
        line = f"{job} train.steps=60 checkpoint.every=7 optim.schedule=cosine"
        clean, killed = Recorded(commands, "clean"), Recorded(commands, "killed")
        commands.run(f"{line} --name clean", 3)
        command = commands.start(f"{line} --name killed", 3, tracked=True, halt_at=55)
        command.wait_for(lambda: max(killed.losses(), default=0) >= 18)
        assert command.kill()[0] == -signal.SIGKILL
        assert 0 < killed.last().step < 60

        summary = commands.run("resume killed", 3, tracked=True)
        assert killed.first_difference(clean) is None
        assert summary["status"] == "finished"
        if store is None:
            return
        experiment = store.get_experiment_by_name(summary["task"])
        assert experiment
        [run] = store.search_runs([experiment.experiment_id], "attributes.run_name = 'killed'")
        assert (run.info.run_id, run.info.status) == (summary["mlflow_run_id"], "FINISHED")
        for key, points in clean.curves().items():
            history = store.get_metric_history(run.info.run_id, key)
            assert sorted((point.step, point.value) for point in history) == sorted(points.items())

    def test_3_each_example_is_scored_once(self, commands: Commands, job: str) -> None:
        line = f"{job} train.precision=fp64 train.micro_batches=3 train.steps=4"
        one = commands.run(f"{line} --name on1")
        tested = one["examples"]["test"]
        assert tested, "the job needs a test split"
        size = next(size for size in itertools.count(3) if tested % size)  # a last, short batch
        three = commands.run(f"{line} train.eval_batch_size={size} --name on3", 3)
        ours, theirs = (Recorded(commands, name).predictions() for name in ("on3", "on1"))
        assert len(ours) == len(theirs) == three["examples"]["test"]
        for row, expected in zip(ours, theirs, strict=True):
            assert row.keys() == expected.keys()
            for column, value in row.items():
                _assert_close(value, expected[column], column)
        assert three["metrics"] == pytest.approx(one["metrics"], abs=1e-9)
        curves = Recorded(commands, "on3").curves()
        scores = {key: points for key, points in curves.items() if key.startswith("test/")}
        assert all(len(points) == 1 for points in scores.values())
        again = commands.run("evaluate on3", 2)["metrics"]
        assert again == pytest.approx({key: three["metrics"][key] for key in scores}, abs=1e-9)
