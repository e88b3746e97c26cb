"""`train.strategy=ddp`: torch's DistributedDataParallel, made to sum and to repeat exactly."""

import inspect
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.engine.group import Group
from raytrain.engine.strategy.base import Strategy


class DDP(Strategy):
    """Every rank has the whole model."""

    def wrap(self, module: nn.Module) -> nn.Module:
        # DDP fails in a step that leaves a sparse parameter unused, so `reduce_sparse` sums those:
        # https://github.com/pytorch/pytorch/issues/80496
        sparse, named = (
            sparse_parameters(module),
            [*module.named_parameters(remove_duplicate=False)],
        )
        ignored = [name for name, each in named if each in sparse]
        if not any(each.requires_grad and each not in sparse for _, each in named):
            return module
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
        # Spurious for a 1 x 1 convolution: https://github.com/pytorch/pytorch/issues/157862
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        # torch 2.13 renamed this option, and warns of the old name:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/distributed.py#L972
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        # find_unused_parameters also stops DDP from rebuilding its buckets after the first pass,
        # which would make a resumed run add in another order than an unbroken one:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/distributed/c10d/reducer.hpp#L150
        with self.group.waiting():
            wrapped = DistributedDataParallel(
                module, find_unused_parameters=True, gradient_as_bucket_view=True, **options
            )
        wrapped.register_comm_hook(self.group, _sum_bucket)
        return wrapped

    def no_sync(self, wrapped: Any) -> AbstractContextManager[object]:
        return getattr(wrapped, "no_sync", nullcontext)()

    def reduce_sparse(self, gradient: Tensor) -> Tensor:
        """The ranks exchange the rows that they have. On a GPU, counting those is a wait."""
        if not self.group.distributed:
            return gradient
        own = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
        indices, values = (self.group.concatenate(x) for x in (own.indices()[0], own.values()))
        summed = torch.sparse_coo_tensor(indices[None], values, own.shape, check_invariants=False)
        return summed if gradient.is_sparse else summed.to_dense()


def _sum_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # DDP would average over ranks; the step divides by the count instead.
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    if bucket.is_last():
        group.begin_wait()
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    """Return the weights of embeddings with `sparse=True`, and modules' `sparse_parameters()`."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    named: list[Any] = [getattr(each, "sparse_parameters", tuple)() for each in model.modules()]
    return {each.weight for each in tables if each.sparse}.union(*named)
