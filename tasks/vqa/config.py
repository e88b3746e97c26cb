"""The settings of video question answering."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raytrain.config import (
    Config,
    Count,
    DataConfig,
    Encoding,
    Int,
    Listed,
    ModelConfig,
    Unset,
    setting,
)


class VideoData(DataConfig):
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
        48, "Side of the square that frames are stretched to.", ge=16, le=1024, multiple_of=4
    )
    clip_frames: Int = setting(5, "Frames in a clip.", ge=1, le=256)
    scales: Annotated[tuple[Annotated[int, Field(ge=1, le=64)], ...], Listed] = setting(
        (3,), "Clips at each temporal scale, like 3 or 1,2,3.", min_length=1, max_length=16
    )
    max_words: Int = setting(40, "Words kept of a question with its choice.", ge=4, le=4096)
    answers: Count = setting(1000, "Commonest training answers that the open head can give.")
    frames: Literal["normal", "blank", "shuffled"] = setting(
        "normal", "An ablation: hide the picture, or the order of frames."
    )
    sample_videos: Int = setting(1200, "Videos in the built-in sample.", ge=10, le=1_000_000)


class LrceModel(ModelConfig):
    name: Literal["lrce"] = setting("lrce", "The model.")
    head: Literal["auto", "open", "choice", "count"] = setting(
        "auto", "Open-ended, multiple-choice or count. auto follows the data."
    )
    width: Int = setting(64, "Width of the cross-modal and text encoders.", ge=1, le=16384)
    layers: Int = setting(2, "Layers of the cross-modal encoder.", ge=1, le=256)
    heads: Count = setting(4, "Attention heads.")
    feedforward: Int = setting(128, "Width of the feed-forward layers.", ge=1, le=65536)
    text_layers: Int = setting(1, "Layers of the text encoder.", ge=0, le=256)
    video_width: Int = setting(64, "Channels that the video encoder ends with.", ge=8, le=8192)
    dropout: float = setting(0.1, "Dropout.", ge=0, lt=1)
    choice_loss: Literal["cross_entropy", "hinge"] = setting(
        "cross_entropy", "Loss of the multiple-choice head."
    )
    penalty: float = setting(0.0, "Weight of the sum of all tensors' unsquared norms.", ge=0)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.width={self.width}")
        return self


class VqaConfig(Config):
    data: VideoData = VideoData()
    model: LrceModel = LrceModel()
