"""One step of `raytrain new`'s model under Lightning's Trainer, on two CPU processes.

Nothing is validated, saved or tracked. Lightning starts its second process itself.
"""

import json
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Circle(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            Path("result.json").write_text(json.dumps({"time": time.time()}))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(points, (points.square().sum(1) < 1.4).long())
    Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Circle(), DataLoader(data, 16, shuffle=True))
