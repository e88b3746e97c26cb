"""The recurrent cross-modal encoder: one summary token reads each clip with the question."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn import Dropout

from ..config import LrceModel

EPSILON = 1e-12


def _learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(
        nn.init.xavier_normal_(torch.empty(math.prod(shape[:-1]), shape[-1])).view(shape)
    )


class SummaryLayer(nn.Module):
    """A post-norm Transformer decoder layer, rearranged for a query of one token.

    Self-attention over one token is its value. Cross-attention applies the key and value
    matrices to the query and the result, not to every memory token, so that a token costs
    heads × width instead of 2 × width². The function is the same.
    """

    def __init__(self, model: LrceModel) -> None:
        super().__init__()
        width = model.width
        self.heads = model.heads
        self.own_value, self.own_out = nn.Linear(width, width), nn.Linear(width, width)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # a bias would shift all scores alike
        self.value = nn.Linear(width, width)
        self.expand, self.contract = (
            nn.Linear(width, model.feedforward),
            nn.Linear(model.feedforward, width),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width, EPSILON) for _ in range(3))
        self.dropout = Dropout(model.dropout)
        # At first a layer passes on what it attends to, at full strength, and adds nothing else.
        # With torch's defaults, a deep post-norm recurrence learns several times more slowly.
        for each in (self.query, self.key):
            nn.init.xavier_uniform_(each.weight)
        for each in (self.value, self.out):
            # In float64, so that the number of threads does not show in the result.
            each.weight.data.copy_(nn.init.orthogonal_(torch.empty(width, width).double()))
        for each in (self.own_out, self.contract):
            nn.init.zeros_(each.weight)
        for each in (self.value, self.out, self.own_out, self.contract):
            nn.init.zeros_(each.bias)

    def _attend(self, summary: Tensor, video: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        _, choices, width = summary.shape
        by_head = (self.heads, width // self.heads)
        query = self.query(summary).unflatten(-1, by_head) / math.sqrt(by_head[1])
        probe = torch.einsum("bchk,hkw->bchw", query, self.key.weight.view(*by_head, width))
        # All choices of a question share its video.
        on_video = (probe.flatten(1, 2) @ video.mT).unflatten(1, (choices, self.heads))
        on_text = probe @ text.mT + mask
        weights = self.dropout(torch.cat([on_video, on_text], -1).softmax(-1))
        of_video, of_text = weights.split([video.shape[1], text.shape[2]], -1)
        mixed = (of_video.flatten(1, 2) @ video).view_as(probe) + of_text @ text
        values = torch.einsum("bchw,hkw->bchk", mixed, self.value.weight.view(*by_head, width))
        values = values + weights.sum(-1, keepdim=True) * self.value.bias.view(by_head)
        attended: Tensor = self.out(values.flatten(2))
        return attended

    def forward(self, summary: Tensor, video: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        """summary (batch, choices, width); video (batch, tokens, width);
        text (batch, choices, words, width); mask (batch, choices, 1, words), 0 or −∞.
        """
        summary = self.norms[0](summary + self.dropout(self.own_out(self.own_value(summary))))
        summary = self.norms[1](summary + self.dropout(self._attend(summary, video, text, mask)))
        hidden = self.dropout(functional.gelu(self.expand(summary)))
        result: Tensor = self.norms[2](summary + self.dropout(self.contract(hidden)))
        return result


class Fusion(nn.Module):
    def __init__(
        self,
        model: LrceModel,
        video_shape: tuple[int, int, int, int],
        text_shape: tuple[int, int],
    ) -> None:
        """The shapes are (clips, steps, cells, width) and (most words, width)."""
        super().__init__()
        (clips, steps, cells, video_width), (words, text_width) = video_shape, text_shape
        width = model.width
        self.from_video = nn.Linear(video_width, width)
        nn.init.zeros_(self.from_video.bias)
        self.from_text = nn.Identity() if text_width == width else nn.Linear(text_width, width)
        self.video_token, self.text_token, self.summary = (_learned(1, width) for _ in range(3))
        self.space, self.time = _learned(cells + 1, width), _learned(steps, 1, width)
        self.clip, self.position = _learned(clips, 1, 1, width), _learned(words + 1, width)
        self.video_norm, self.text_norm, self.norm = (
            nn.LayerNorm(width, EPSILON) for _ in range(3)
        )
        self.layers = nn.ModuleList(SummaryLayer(model) for _ in range(model.layers))
        self.dropout = Dropout(model.dropout)

    def forward(self, video: Tensor, text: Tensor, padding: Tensor) -> Tensor:
        """video (batch, clips, steps, cells, ·), text (batch, choices, words, ·) and its padding
        (batch, choices, words) → the last summary (batch, choices, width).
        """
        video = _prepend(self.video_token, self.from_video(video))
        video = self.dropout(self.video_norm(video + (self.space + self.time + self.clip)))
        text = _prepend(self.text_token, self.from_text(text))
        text = self.dropout(self.text_norm(text + self.position[: text.shape[2]]))
        padding = functional.pad(padding, (1, 0)).unsqueeze(2)
        mask = torch.zeros_like(padding, dtype=text.dtype).masked_fill(padding, -math.inf)
        summary = self.summary.expand(*text.shape[:2], -1).contiguous()  # as all later ones are
        for clip in video.flatten(2, 3).unbind(1):
            read = summary
            for layer in self.layers:
                read = layer(read, clip, text, mask)
            summary = self.dropout(self.norm(summary + read))
        return summary


def _prepend(token: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([token.to(tokens.dtype).expand(*tokens.shape[:-2], 1, -1), tokens], -2)
