"""What a test's run has left in its folder."""

import itertools
import json
from typing import Any

from raytrain.runs.checkpoints import STATE, WEIGHTS, Checkpoint, checkpoints
from raytrain.runs.journal import METRICS, Record, metrics_of
from raytrain.storage.local import Folder
from raytrain.testing.commands import Commands

COMMON = (
    "train.log_every=1 train.threads=1 train.eval_every=8 train.eval_batch_size=3 train.device=cpu"
)
"""A job's own settings follow, and so may ask for GPUs."""
PREDICTIONS = "reports/predictions.table.json"


class Recorded:
    def __init__(self, commands: Commands, name: str) -> None:
        self.folder = Folder(commands.home / "runs" / name)

    def records(self) -> list[Record]:
        return [json.loads(line) for line in self.folder.read(METRICS).split(b"\n")[:-1]]

    def curve(self, key: str, records: list[Record] | None = None) -> dict[int, float]:
        points = [(each["step"], each[key]) for each in records or self.records() if key in each]
        assert len(dict(points)) == len(points), f"a step has two points of {key}"
        return dict(points)

    def curves(self) -> dict[str, dict[int, float]]:
        """Return all curves but timings."""
        records = self.records()
        keys = dict.fromkeys(key for each in records for key in metrics_of(each))
        curves = {key: self.curve(key, records) for key in keys}
        return {key: points for key, points in curves.items() if not key.startswith("perf/")}

    def losses(self) -> dict[int, float]:
        return self.curves().get("train/loss", {})

    def last(self) -> Checkpoint:
        return checkpoints(self.folder)[0]

    def has_predictions(self) -> bool:
        return self.folder.exists(PREDICTIONS)

    def predictions(self) -> list[dict[str, Any]]:
        stored = self.folder.read(PREDICTIONS)
        assert stored, "Task.report must return a table named predictions, with a row per example"
        table = json.loads(stored)
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def first_difference(self, other: "Recorded") -> str | None:
        """Say where two runs differ in any bit, of their curves or their last checkpoints."""
        ours, theirs = self.curves(), other.curves()
        points = {(step, key) for each in (ours, theirs) for key in each for step in each[key]}
        for step, key in sorted(points):
            one, another = (each.get(key, {}).get(step) for each in (ours, theirs))
            if one != another:
                return f"{key} at step {step} is {one}, and not {another}"
        pairs = zip(*([each.last(), *each.last().shards()] for each in (self, other)), strict=True)
        for (own, its), file in itertools.product(pairs, (WEIGHTS, STATE)):
            if own.folder.read(file) != its.folder.read(file):
                return f"{file} differs"
        return None
