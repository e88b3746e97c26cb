"""Predicting a prepared split with a saved model."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from raytrain.engine.evaluator import predict_split
from raytrain.engine.group import Group
from raytrain.engine.precision import matmul_precision
from raytrain.errors import UsageError
from raytrain.inference.model import SavedModel
from raytrain.task import Dataset, OnProgress


class SplitView(NamedTuple):
    """The first examples of a prepared split."""

    folder: Path
    split: str
    examples: int


def predict_view(
    saved: SavedModel, split_view: SplitView, group: Group, progress: OnProgress = lambda *_: None
) -> tuple[Dataset, pa.Table | None]:
    """Like `predict_split`, outside training. Also returns the split."""
    if not split_view.folder.exists():
        raise UsageError(
            f"Rank {group.rank} lacks {split_view.folder}. All need one RAYTRAIN_HOME."
        )
    if (first := group.broadcast(split_view.examples)) != split_view.examples:
        raise UsageError(
            f"The nodes have different data: rank 0 finds {first:,} examples, and rank "
            f"{group.rank} finds {split_view.examples:,}."
        )
    data = saved.task.open(split_view.folder, split_view.split)

    def tell() -> bool:
        progress("Scoring batches", group.heartbeat.done, group.heartbeat.total)
        return False

    model = saved.model(group.device)
    with matmul_precision(group.device, saved.task.config.train.precision):
        return data, predict_split(
            saved.task, model, data, split_view.examples, group, tell, saved.changing
        )
