"""Control variates: a gradient for each client, and their mean."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.errors import RaytrainError
from raytrain.task import Indices

from .assignment import Assigner, ClientChunk


def allocate(shape: tuple[int, int], dtype: Any, memory_mb: int, folder: Path) -> NDArray[Any]:
    """Return zeros: in memory, or mapped from a nameless file, which no crash can leave behind."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    if size <= memory_mb << 20:
        return np.zeros(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process by SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, dtype, "w+", shape=shape)
    except OSError as error:
        raise RaytrainError(
            f"Cannot keep {size / 2**20:,.0f} MB of control variates in {folder}: "
            f"{error.strerror}. Name another folder as federated.spill_to."
        ) from None


class Variates:
    """All ranks call every method together, except `correction`."""

    def __init__(self, assigner: Assigner, count: int, folder: Path) -> None:
        self.assigner = assigner
        self.group = assigner.group
        self.like = assigner.gradients.weights.tensors[0].detach()
        size, settings = assigner.gradients.weights.size, assigner.config.federated
        dtype = np.float64 if self.like.dtype == torch.float64 else np.float32
        self.rows: NDArray[Any] | Tensor
        """On a GPU they stay there if they fit. On disk, each chunk waits for its copies."""
        if self.like.is_cuda and count * size * self.like.itemsize <= settings.memory_mb << 20:
            self.rows = self.like.new_zeros(count, size)
        else:
            folder = settings.spill_to or folder
            self.rows = allocate((count, size), dtype, settings.memory_mb, folder)
        self.mean = self.like.new_zeros(size, dtype=torch.float64)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(
            self.like.device, non_blocking=True
        )

    def _read(self, slots: Indices) -> Tensor:
        if isinstance(self.rows, Tensor):
            return self.rows.index_select(0, self._upload(slots))
        return self._upload(self.rows[slots])

    def _write(self, slots: Indices, values: Tensor) -> None:
        if isinstance(self.rows, Tensor):
            self.rows.index_copy_(0, self._upload(slots), values)
        else:
            self.rows[slots] = values.cpu().numpy()

    def _slots(self, clients: Indices) -> Indices:
        return clients

    def _gradients(self, chunk: ClientChunk, weights: Tensor, statistics: Tensor) -> Tensor:
        """Return this rank's mean gradients. What they do to BatchNorm's statistics is dropped."""
        if not chunk.batches:
            return weights.new_empty(0, len(weights))
        rows = statistics.repeat(len(chunk.own), 1)
        return self.assigner.gradients.mean(weights, rows, chunk.batches)[0]

    def correction(self, clients: Indices) -> Tensor:
        """Return what each client adds to its gradients: the mean less its own variate."""
        return self.mean.to(self.like.dtype) - self._read(self._slots(clients))


class Fresh(Variates):
    """EPISODE's: measured anew in each round, by its clients. They cost a second all-reduce."""

    def _slots(self, clients: Indices) -> Indices:
        return np.searchsorted(self.chosen, clients)

    def measure(self, chunks: list[ClientChunk], weights: Tensor, statistics: Tensor) -> None:
        self.chosen = np.concatenate([chunk.clients for chunk in chunks])
        self.mean.zero_()
        for chunk in chunks:
            gradients = self._gradients(chunk, weights, statistics)
            self._write(self._slots(chunk.own), gradients)
            self.mean += self.assigner.weigh(chunk.own, gradients)
        with self.group.waiting():
            self.group.start_sum(self.mean)()
        self.mean /= self.assigner.masses[self.chosen].sum()


class Remembered(Variates):
    """SCAFFOLD's and EPISODE++'s: kept from a client's last round.

    Every rank holds all of them, so any rank can take any client, and rank 0 can save them.
    """

    def __init__(self, assigner: Assigner, folder: Path) -> None:
        super().__init__(assigner, len(assigner.clients), folder)
        self._change = torch.zeros_like(self.mean)
        self._mass = float(assigner.masses.sum())
        self._blank = True

    def initialise(self, weights: Tensor, statistics: Tensor) -> None:
        config, everyone = self.assigner.config, np.arange(len(self.rows))
        shape = config.federated.local_steps, config.train.batch_size
        for chunk in self.assigner.chunks(everyone, "first variates", 0, *shape):
            self.replace(chunk, self._gradients(chunk, weights, statistics))
        self.settle()

    def replace(self, chunk: ClientChunk, own: Tensor) -> None:
        """Take the new variates of a chunk's clients, of which this rank has made `own`."""
        new = self.group.interleave(own, len(chunk.clients))
        self._change += self.assigner.weigh(chunk.clients, new.double() - self._read(chunk.clients))
        self._write(chunk.clients, new)
        self._blank = False

    def settle(self) -> None:
        """Move the mean, which all chunks of a round have to see unchanged."""
        self.mean += self._change / self._mass
        self._change.zero_()

    def state_dict(self) -> dict[str, Any]:
        if self._blank:
            return {}
        on_disk = isinstance(self.rows, np.memmap)
        return {"mean": self.mean, "rows": self.rows if on_disk else torch.as_tensor(self.rows)}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._blank = not stored
        if stored:
            self.mean.copy_(stored["mean"])
            rows = stored["rows"]  # from a GPU, the host or a disk, to any of them
            if isinstance(self.rows, Tensor):
                self.rows.copy_(rows if isinstance(rows, Tensor) else torch.tensor(rows))
            else:
                self.rows[:] = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
