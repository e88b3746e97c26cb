"""`raytrain new`'s model under Lightning's Trainer, on two CPU processes.

    python lightning_run.py STEPS

Nothing is validated, saved or tracked. Lightning starts its second process itself.
"""

import json
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Circle(LightningModule):
    def __init__(self):
        super().__init__()
        self.times = []
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        self.times.append(time.time())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    steps, model = int(sys.argv[1]), Circle()
    points = torch.randn(1000 + 32 * steps, 2, generator=torch.Generator().manual_seed(0))
    inside = (points.square().sum(1) < 1.4).long()
    Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(TensorDataset(points[1000:], inside[1000:]), 16, shuffle=True))
    if model.global_rank == 0:
        right = model.net.eval()(points[:1000]).argmax(1) == inside[:1000]
        result = {"times": model.times, "accuracy": right.double().mean().item()}
        Path("result.json").write_text(json.dumps(result))
