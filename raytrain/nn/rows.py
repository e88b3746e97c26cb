"""Reading and writing rows of a large table. On a CPU, NumPy's are several times as fast."""

import torch
from torch import Tensor


def _suits_numpy(table: Tensor) -> bool:
    return table.is_cpu and table.dtype != torch.bfloat16


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, without a gradient."""
    if _suits_numpy(table):
        return torch.from_numpy(table.detach().numpy().take(rows.numpy(), 0))
    return table.detach().index_select(0, rows)


def put_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table[rows] = values`, without a gradient."""
    if _suits_numpy(table):
        table.detach().numpy()[rows.numpy()] = values.numpy()
    else:
        table.detach().index_copy_(0, rows, values)
