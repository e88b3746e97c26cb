"""LRCE: two encoders, their fusion, and a head with its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.errors import UsageError
from raytrain.task import Assets

from ..config import VqaConfig
from ..data.dataset import Batch
from ..data.encode import IGNORED
from ..data.vocabulary import PAD, Vocabulary
from .backbones import (
    Standardizer,
    TextBackbone,
    VideoBackbone,
    facts_of,
    text_backbone,
    video_backbone,
)
from .encoders import TextEncoder, VideoEncoder
from .fusion import Fusion

MARGIN = 1.0


class Lrce(nn.Module):
    def __init__(
        self, config: VqaConfig, vocabulary: Vocabulary, assets: Assets | None = None
    ) -> None:
        """`assets` describe any pretrained encoders, whose weights start at random here."""
        super().__init__()
        model, data, facts = config.model, config.data, facts_of(assets or {})
        self.origin = facts.get("origin", "")
        self.kind = vocabulary.head
        self.hinge = model.choice_loss == "hinge"
        self.video: VideoEncoder | VideoBackbone
        self.text: TextEncoder | TextBackbone
        self.standardiser: nn.Module = nn.Identity()
        if assets and "video" in facts:
            self.video = video_backbone(assets, model.freeze_video)
            steps = self.video.steps(vocabulary.clip_frames)
            self.standardiser = Standardizer(self.video.cells, self.video.width)
        else:
            self.video = VideoEncoder(model.video_width, data.frame_size, vocabulary.clip_frames)
            steps = self.video.steps
        if assets and "text" in facts:
            self.text = text_backbone(assets, model.freeze_text)
        else:
            in_attention = config.train.dropout_seed == "micro_batch"
            self.text = TextEncoder(model, len(vocabulary.words), data.max_words, in_attention)
        video_shape = (vocabulary.clips, steps, self.video.cells, self.video.width)
        self.fusion = Fusion(model, video_shape, (data.max_words, self.text.width))
        self.head = nn.Linear(model.width, len(vocabulary.answers) if self.kind == "open" else 1)
        if self.kind == "count":
            # Every output starts near the mean, and above 0, where the ReLU passes gradient.
            nn.init.normal_(self.head.weight, std=0.01 / model.width**0.5)
            nn.init.constant_(self.head.bias, max(vocabulary.mean_count, 0.1))

    def forward(self, batch: Batch) -> Tensor:
        """Return scores (batch, answers or choices), or counts (batch,)."""
        if batch.origin not in (None, self.origin):
            raise UsageError(
                "A pretrained encoder has changed since this run began, so its tokens or features "
                "no longer fit the model. Restore it, or submit a new run."
            )
        if (video := batch.video) is None:
            video = self.video(batch.clips.flatten(0, 1)).unflatten(0, batch.clips.shape[:2])
        absent = batch.tokens[..., 0] == PAD  # a choice that this question does not have
        # Attention over nothing but padding is not defined, so an absent choice gets one word.
        tokens = torch.cat([batch.tokens[..., :1] + absent[..., None], batch.tokens[..., 1:]], -1)
        if (text := batch.text) is None:
            text = self.text(tokens.flatten(0, 1), batch.segments.flatten(0, 1))
            text = text.unflatten(0, absent.shape)
        scores: Tensor = self.head(self.fusion(self.standardiser(video), text, tokens == PAD))
        scores = scores.flatten(1).to(torch.promote_types(scores.dtype, torch.float32))
        if self.kind == "count":
            return scores[:, 0].relu()
        return scores.masked_fill(absent, -torch.inf) if self.kind == "choice" else scores

    def losses(self, outputs: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return each example's loss, 0 for an ignored label. `targets` are soft labels."""
        if self.kind == "count":
            return (outputs - labels).square()
        if self.kind == "choice" and self.hinge:
            gaps = (MARGIN + outputs - outputs.gather(1, labels[:, None])).relu()
            return gaps.scatter(1, labels[:, None], 0.0).sum(1)
        if targets is not None:  # an absent choice has the score -inf
            return -(outputs.log_softmax(1).masked_fill(targets == 0, 0) * targets).sum(1)
        return functional.cross_entropy(outputs, labels, ignore_index=IGNORED, reduction="none")
