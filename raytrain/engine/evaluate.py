"""Predicting each example of a split exactly once."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.engine.buffers import Unchanged
from raytrain.engine.group import Group
from raytrain.engine.loading import autocast, prefetch, to_device
from raytrain.engine.modes import evaluating
from raytrain.engine.plan import derive_seed
from raytrain.errors import RaytrainError
from raytrain.task import AnyTask, Dataset


def predict_split(
    task: AnyTask,
    model: nn.Module,
    data: Dataset,
    examples: int,
    group: Group,
    interrupted: Callable[[], bool],
    changing: Iterable[str] = (),
) -> pa.Table | None:
    """Predict the first `examples` examples. All ranks call it, and rank 0 gets them in order.

    Whole batches are dealt to the ranks, so the batches are the same on any number of workers and
    none is padded. If any rank is interrupted, rank 0 gets None too. `changing` names buffers that
    training is known to write.
    """
    train = task.config.train
    size = train.eval_batch_size or train.batch_size
    starts = range(0, examples, size)
    own = starts[group.rank :: group.size]
    group.heartbeat.done, group.heartbeat.total = 0, len(own)

    def load(start: int) -> Any:
        return data.batch(np.arange(start, min(start + size, examples)), None)

    tables, buffers = {}, Unchanged(model, changing)
    with closing(prefetch(load, own, group.device)) as batches, evaluating(model), torch.no_grad():
        for start, batch in zip(own, batches, strict=True):
            if interrupted():
                break
            group.seed(derive_seed("evaluate", start))
            with autocast(group.device, train.precision):
                columns = task.predict(model, to_device(batch, group.device, train.precision))
            tables[start] = _table(columns, min(size, examples - start))
            buffers.restore()
            group.heartbeat.done += 1
            group.heartbeat.moves += 1
    tables = {start: table for part in group.gather(tables) for start, table in part.items()}
    if len(tables) < len(starts):
        return None
    return pa.concat_tables([tables[start] for start in starts], promote_options="permissive")


def _table(columns: Mapping[str, Any], rows: int) -> pa.Table:
    arrays = {}
    for name, column in columns.items():
        if isinstance(column, Tensor):
            column = (column.double() if column.is_floating_point() else column).cpu().numpy()
        if len(column) != rows:
            raise RaytrainError(
                f"The task predicted {len(column)} values of {name!r} for {rows} examples."
            )
        arrays[name] = list(column) if getattr(column, "ndim", 1) > 1 else column
    return pa.table(arrays)
