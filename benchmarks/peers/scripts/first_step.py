"""One step of the smallest DDP job, under torchrun or else under a default TorchTrainer."""

import json
import os
import sys
import time
from pathlib import Path

import torch

RESULT = Path("result.json").resolve()


def step() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    if torch.distributed.get_rank() == 0:
        RESULT.write_text(json.dumps({"time": time.time()}))


if __name__ == "__main__" and "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    step()
    torch.distributed.destroy_process_group()
elif __name__ == "__main__":
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(step, scaling_config=ScalingConfig(num_workers=int(sys.argv[1]))).fit()
