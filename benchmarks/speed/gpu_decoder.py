"""A task of the size of GPT-2 small, as a user would write it, on random tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.simple import TorchTask

WORDS, LENGTH, WIDTH, HEADS, LAYERS = 50_304, 1024, 768, 12, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inward = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.outward = nn.Linear(WIDTH, WIDTH)
        wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.inward(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        read = functional.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        x = x + self.outward(read.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = (nn.Embedding(each, WIDTH) for each in (WORDS, LENGTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        for each in (self.words, self.positions):
            nn.init.normal_(each.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the mean loss."""
        states = self.blocks(self.words(tokens[:, :-1]) + self.positions.weight)
        logits = functional.linear(states, self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Decoder(TorchTask):
    mixed_precision = True

    def dataset(self, split: str) -> Tensor | None:
        return torch.randint(WORDS, (4096 if split == "train" else 16, LENGTH + 1))

    def network(self) -> Network:
        return Network()

    def step(self, model: Network, batch: Tensor) -> dict[str, Tensor]:
        return {"loss": model(batch)}
