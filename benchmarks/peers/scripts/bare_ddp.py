"""A run's model, batches and optimizer in a bare DDP loop: `torchrun bare_ddp.py RUN`.

It has raytrain's allocator settings too, so that only the loop differs.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from prepared import of_run
from torch import Tensor, nn

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.optim.optimizer import build_optimizer
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.plan import Plan
from raytrain.launch.resources import cores
from raytrain.nn.seeded import Draws, keys_of
from raytrain.system import memory
from raytrain.task import AnyTask


class MeanLoss(nn.Module):
    def __init__(self, task: AnyTask, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Any) -> Tensor:
        total, items = self.task.loss(self.model, batch)
        return total / items


def main(run: str) -> None:
    dist.init_process_group("gloo")
    task, prepared = of_run(run)
    config, data = task.config, task.open(prepared.folder, "train")
    torch.set_num_threads(max(1, cores() // dist.get_world_size()))
    plan, model = Plan(config, len(data), data.lengths()), new_model(task, prepared.assets)
    shared = nn.parallel.DistributedDataParallel(MeanLoss(task, model))
    optimizer = build_optimizer(model, config.optim)
    memory.tune_for_training()
    times, losses, draws = [], [], Draws(model, torch.device("cpu"))
    for step in range(1, plan.steps + 1):
        own = plan.micro_batches(step)[dist.get_rank()]
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * lr_scale(plan, step)
        torch.default_generator.manual_seed(own.dropout_seed)
        draws.begin(keys_of(data.row_seeds(own.indices, own.seeds)))
        optimizer.zero_grad()
        loss = shared(data.batch(own.indices, own.seeds))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_norm, foreach=True)
        optimizer.step()
        losses.append(loss.item())
        times.append(time.time())
    dist.all_reduce(mean := torch.tensor(losses) / dist.get_world_size())
    if dist.get_rank() == 0:
        Path("result.json").write_text(json.dumps({"times": times, "losses": mean.tolist()}))
    dist.barrier()
    del shared
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
