"""The settings of video question answering."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raytrain.config import (
    Config,
    Count,
    Encoding,
    FileData,
    Int,
    Listed,
    Location,
    ModelConfig,
    Names,
    OptimConfig,
    Unset,
    setting,
)
from raytrain.storage import patterns

SWINS = ("swin3d_t", "swin3d_s", "swin3d_b")
Channel = Annotated[float, Field(ge=0, le=1)]
Spread = Annotated[float, Field(gt=0, le=1)]
Column = Annotated[str | None, Unset]


class VideoData(FileData):
    media: Annotated[Location | None, Unset] = setting(
        None,
        "Folder of the videos, images or folders of frames. Absent: found from the table's.",
        resumable=True,
    )
    answer_files: Names = setting(
        (),
        "Files or globs of answers that are apart from their questions. Absent: found.",
        resumable=True,
    )
    video: Column = setting(None, "Column of the videos' or images' files. Absent: recognised.")
    question: Column = setting(None, "Column of questions, likewise.")
    answer: Column = setting(None, "Column of answers, likewise.")
    choices: Column = setting(None, "Column that lists each question's choices, likewise.")
    type: Column = setting(None, "Column of the types that group the scores, likewise.")
    start: Column = setting(None, "Column of the time at which a segment starts, likewise.")
    end: Column = setting(None, "Column of the time at which it ends, likewise.")
    segments: bool = setting(True, "Show a question only the video between its start and end.")
    time_unit: Literal["auto", "seconds", "milliseconds", "frames"] = setting(
        "auto", "Unit of start and end. auto: seconds, unless the column's name says ms or frame."
    )
    frame_rate: Annotated[Annotated[float, Field(gt=0)] | None, Unset] = setting(
        None, "Frames a second in folders of frames, which start and end times need."
    )
    decimal: Literal["auto", "point", "comma"] = setting("auto", "The times' decimal mark.")
    answer_separator: Annotated[Annotated[str, Field(min_length=1)] | None, Unset] = setting(
        None, "What divides several answers in one cell, like ;. Absent: only lists hold several."
    )
    subset: Annotated[Literal["action", "transition", "frameqa", "count"] | None, Unset] = setting(
        None, "TGIF-QA's question type, if the folder has several."
    )
    hold_out: Literal["auto", "video", "question"] = setting(
        "auto", "What a missing split is held out by. auto: video, but question for VQA-RAD."
    )
    on_bad: Literal["error", "skip"] = setting(
        "error", "What to do with missing or corrupt media, and with incomplete rows."
    )
    encoding: Encoding = setting(
        None, "Encoding of the tables. Absent: UTF-8, UTF-16, UTF-32 or Windows-1252, as found."
    )
    first_choice: Annotated[Annotated[int, Field(ge=0, le=1)] | None, Unset] = setting(
        None, "Whether numbered choices count from 0 or 1. Absent: as the answers show."
    )
    frame_size: Int = setting(
        48,
        "Side of the square that frames are stretched to. 224 with a pretrained encoder.",
        ge=16,
        le=1024,
        multiple_of=4,
    )
    clip_frames: Int = setting(5, "Frames in a clip.", ge=1, le=256)
    scales: Annotated[tuple[Annotated[int, Field(ge=1, le=64)], ...], Listed] = setting(
        (3,), "Clips at each temporal scale, like 3 or 1,2,3.", min_length=1, max_length=16
    )
    spread_one_clip: bool = setting(
        True, "With scales=1, cover the whole video. LRCE's whole strides leave out its end."
    )
    max_words: Int = setting(
        40,
        "Words, or a pretrained encoder's tokens, kept of a question with its choice.",
        ge=4,
        le=4096,
    )
    normalize_answers: bool = setting(
        True, "Open answers lose articles and punctuation, and small numbers become digits."
    )
    answers: Count = setting(1000, "Commonest training answers that the open head can give.")
    frames: Literal["normal", "blank", "shuffled"] = setting(
        "normal", "An ablation: hide the picture, or the order of frames."
    )
    cache_features: bool = setting(
        True, "Run frozen encoders once and keep their output on disk, instead of in every step."
    )
    sample_videos: Int = setting(1200, "Videos in the built-in sample.", ge=10, le=1_000_000)

    @model_validator(mode="before")
    @classmethod
    def _media_beside_the_tables(cls, given: Any) -> Any:
        """A folder that the working directory lacks may be named from the data's."""
        media, path = (given.get(k) if isinstance(given, dict) else None for k in ("media", "path"))
        if isinstance(media, str) and isinstance(path, str | Path) and not os.path.exists(media):
            beside = patterns.folder_of(Path(os.path.expanduser(path))) / media
            return given | {"media": beside} if os.path.isdir(beside) else given
        return given


class LrceModel(ModelConfig):
    name: Literal["lrce"] = setting("lrce", "The model.")
    head: Literal["auto", "open", "choice", "count"] = setting(
        "auto", "Open-ended, multiple-choice or count. auto follows the data."
    )
    video_encoder: Annotated[str | None, Unset] = setting(
        None,
        "A Hugging Face image model's name or folder, or swin3d_t, swin3d_s or swin3d_b. "
        "Absent: a small encoder, from scratch.",
    )
    text_encoder: Annotated[str | None, Unset] = setting(
        None, "A Hugging Face encoder's name or folder. Absent: a small one, from scratch."
    )
    video_revision: str | None = setting(
        None, "The video encoder's branch, tag or commit. Absent: main. A run records the commit."
    )
    text_revision: str | None = setting(None, "The same for the text encoder.")
    video_weights: str | None = setting(
        None, "Video Swin's weights: a file, or random. Absent: torchvision's, of Kinetics-400."
    )
    freeze_video: bool = setting(False, "Keep the pretrained video encoder as it is.")
    freeze_text: bool = setting(False, "Keep the pretrained text encoder as it is.")
    standardise: bool = setting(
        True, "Centre and scale a frozen video encoder's features, by the training media."
    )
    grid: Int = setting(
        7, "Most cells along a side of a pretrained video encoder's output.", ge=1, le=256
    )
    pixel_mean: Annotated[tuple[Channel, Channel, Channel] | None, Listed, Unset] = setting(
        None, "Taken off red, green and blue, from 0 to 1. Absent: the pretrained encoder's own."
    )
    pixel_std: Annotated[tuple[Spread, Spread, Spread] | None, Listed, Unset] = setting(
        None, "What they are then divided by. Absent: the pretrained encoder's own."
    )
    width: Int = setting(64, "Width of the cross-modal and small text encoders.", ge=1, le=16384)
    layers: Int = setting(2, "Layers of the cross-modal encoder.", ge=1, le=256)
    heads: Count = setting(4, "Attention heads.")
    feedforward: Int = setting(128, "Width of the feed-forward layers.", ge=1, le=65536)
    text_layers: Int = setting(1, "Layers of the small text encoder.", ge=0, le=256)
    video_width: Int = setting(64, "Channels of the small video encoder.", ge=8, le=8192)
    dropout: float = setting(0.1, "Dropout. A pretrained encoder keeps its own.", ge=0, lt=1)
    choice_loss: Literal["cross_entropy", "hinge"] = setting(
        "cross_entropy", "Loss of the multiple-choice head."
    )
    penalty: float = setting(0.0, "Weight of the sum of all tensors' unsquared norms.", ge=0)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.width={self.width}")
        return self

    @model_validator(mode="after")
    def _encoders_take_their_settings(self) -> Self:
        needs = dict.fromkeys(("freeze_video", "pixel_mean", "pixel_std"), "video_encoder")
        for name, encoder in (needs | {"freeze_text": "text_encoder"}).items():
            if getattr(self, name) and not getattr(self, encoder):
                raise ValueError(f"model.{name} is for a pretrained encoder. Set model.{encoder}")
        if self.video_weights and self.video_encoder not in SWINS:
            raise ValueError(
                "model.video_weights is for Video Swin, like model.video_encoder=swin3d_b"
            )
        return self

    def frozen(self, part: str) -> bool:
        return {"video": self.freeze_video, "text": self.freeze_text}.get(part, False)


class VqaConfig(Config):
    data: VideoData = VideoData()
    model: LrceModel = LrceModel()

    @field_validator("optim")
    @classmethod
    def _frozen_parts_have_no_rate(cls, optim: OptimConfig, info: ValidationInfo) -> OptimConfig:
        """So that a recipe or a search that sets a rate can also freeze that encoder."""
        model, rates = info.data.get("model", LrceModel()), optim.group_lr.items()
        kept = {part: rate for part, rate in rates if not model.frozen(part.partition(".")[0])}
        return optim.model_copy(update={"group_lr": kept})
