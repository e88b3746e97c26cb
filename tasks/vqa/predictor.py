"""Answering new questions with a trained model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raytrain.data.images import png
from raytrain.data.values import as_text
from raytrain.errors import UsageError
from raytrain.task import Assets, BadInput, Field, Predictor

from .config import VqaConfig
from .data.clips import Media, Segment, cut, decode_media, whole_of
from .data.dataset import Batch, input_rows
from .data.media import BadMediaError, Decoded, Span, sampler_of
from .data.questions import MAX_CHOICES
from .data.sources import stream_unanswered
from .data.tokens import QuestionTokenizer
from .data.vocabulary import TIME_UNIT, UNKNOWN, Vocabulary, plain
from .metrics import rounded_counts
from .models.backbones import VideoBackbone, facts_of
from .models.features import encode_clips
from .models.lrce import Lrce

REQUEST_PIXELS = 1 << 36
"""In all frames of a request's video: 18 minutes of 1080p. A small file can unpack to far more."""
GIVES = {
    "open": (Field("answer"), Field("confidence", "number")),
    "choice": (Field("answer"), Field("index", "integer"), Field("confidence", "number")),
    "count": (Field("answer"), Field("count", "number")),
}


class Request(NamedTuple):
    media: Media
    question: str
    choices: tuple[str, ...]
    """As they were written."""
    name: str = ""
    """Of the media, in a table."""
    place: str = ""


class VqaPredictor(Predictor[Request]):
    """Each question goes through the model alone, so that its neighbours cannot show in it."""

    def __init__(self, config: VqaConfig, model: Lrce, assets: Assets) -> None:
        self.data = config.data
        self.model = model
        self.device = next(model.parameters()).device
        self.vocabulary = Vocabulary.from_assets(assets)
        self.tokenizer = QuestionTokenizer(assets, config.data.max_words)
        self.chunk = config.train.eval_batch_size or config.train.batch_size
        choices = [Field("choices", many=True)] if model.kind == "choice" else []
        self.unit = assets.get(TIME_UNIT, b"").decode()
        times = [Field(name, "number", required=False) for name in ("start", "end") if self.unit]
        self.takes = (Field("video", "bytes"), Field("question"), *choices, *times)
        self.gives = (Field("video", required=False), *times, Field("question"), *GIVES[model.kind])
        facts = facts_of(assets)
        needs = (facts[part].get("swin") for part in ("video", "text") if part in facts)
        self.requires = sorted({"torchvision" if swin else "transformers" for swin in needs})

    def _choices(self, given: Sequence[str]) -> tuple[str, ...]:
        if self.model.kind != "choice":
            return ()
        if sum(map(bool, given)) < 2:
            raise UsageError("this model picks among choices, and there are fewer than two")
        if len(given) > MAX_CHOICES:
            raise UsageError(f"{len(given):,} choices are over the limit of {MAX_CHOICES}")
        return tuple(given)

    def read(self, path: Path) -> Iterator[Request | BadInput]:
        for each in stream_unanswered(path, self.data, self.model.kind == "choice"):
            try:
                if each.flaw or each.file is None:
                    raise UsageError(each.flaw or f"{each.media[:200]} is missing")
                yield Request(
                    each.file, each.text, self._choices(each.written), each.media, each.place
                )
            except UsageError as error:
                yield BadInput(f"{each.place}: {error}")

    def parse(self, request: Mapping[str, Any]) -> Request:
        if not (question := as_text(request.get("question"))):
            raise UsageError("the question is empty")
        choices = self._choices([as_text(each) for each in request.get("choices", ())])
        span = Span.of(request.get("start"), request.get("end"), self.unit)
        return Request(cut(bytes(request["video"]), span), question, choices)

    def example(self) -> dict[str, Any]:
        choices = {"choices": ["red", "blue"]} if self.model.kind == "choice" else {}
        question = " ".join(self.vocabulary.words[:4]) or "What is this?"
        return {"video": png(Image.new("RGB", (16, 16), "red")), "question": question, **choices}

    def answer(self, inputs: Sequence[Request]) -> list[dict[str, Any]]:
        by_media: dict[Media, list[int]] = {}
        for number, each in enumerate(inputs):
            by_media.setdefault(each.media, []).append(number)
        answers = list(map(self._repeated, inputs))
        for media, numbers in by_media.items():
            try:
                video = self._encode_video(self._decode(media))
            except BadMediaError as error:
                for number in numbers:
                    name, place = inputs[number].name, inputs[number].place
                    subject = f"{place}: {name[:200]}" if name else "the video"
                    answers[number]["error"] = f"{subject} {error}"
            else:
                for number in numbers:
                    answers[number] |= self._reply(video, inputs[number])
        return answers

    def _repeated(self, request: Request) -> dict[str, Any]:
        told: dict[str, Any] = {"video": request.name} if request.name else {}
        if self.unit and isinstance(request.media, Segment):
            span = request.media.span
            scale = 1000 if self.unit == "milliseconds" and not span.in_frames else 1
            times = {"start": span.start, "end": span.end}
            told |= {
                name: round(time * scale, 6) for name, time in times.items() if time < math.inf
            }
        return told | {"question": request.question}

    def _decode(self, media: Media) -> Decoded:
        budget = REQUEST_PIXELS if isinstance(whole_of(media), bytes) else math.inf
        try:
            return decode_media(media, self.data.frame_size, sampler_of(self.data), budget)
        except OSError as error:
            raise BadMediaError(f"cannot be read ({error.strerror})") from None

    def _encode_video(self, decoded: Decoded) -> Tensor:
        """→ (1, clips, steps, cells, width)."""
        [rows] = input_rows(decoded.clips[None], self.vocabulary, self.data)
        frames = decoded.frames * np.uint8(self.data.frames != "blank")
        if isinstance(encoder := self.model.video, VideoBackbone):
            return encode_clips(encoder, frames.__getitem__, rows)[None]
        video: Tensor = encoder(torch.from_numpy(frames[rows]).to(self.device))
        return video[None]

    def _reply(self, video: Tensor, request: Request) -> dict[str, Any]:
        texts = self.tokenizer.read([(request.question, [plain(each) for each in request.choices])])
        tokens, segments = (torch.from_numpy(each).to(self.device) for each in texts.trimmed())
        nothing = torch.empty(0)
        [output] = self.model(Batch(nothing, tokens, segments, nothing, video)).double().cpu()
        if not output.isfinite().all():
            return {"error": "the model's output for it is not a number"}
        reply = self._result(output, request.choices)
        if self.vocabulary.words and (tokens <= UNKNOWN).all():
            reply["warning"] = "the model knows none of its words"
        return reply

    def _result(self, output: Tensor, choices: Sequence[str]) -> dict[str, Any]:
        if self.model.kind == "count":
            [answer] = rounded_counts([output.item()], self.vocabulary)
            return {"answer": answer, "count": round(output.item(), 4)}
        if choices:
            output = output.masked_fill(torch.tensor([not each for each in choices]), -torch.inf)
        best = int(output.argmax())
        return {
            "answer": (choices or self.vocabulary.answers)[best],
            **({"index": best} if choices else {}),
            "confidence": round(output.softmax(0)[best].item(), 4),
        }
