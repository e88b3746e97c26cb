"""The settings of translation, and the defaults that go with each model."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raytrain.config import (
    Config,
    Count,
    Encoding,
    FileData,
    Int,
    Listed,
    Location,
    ModelConfig,
    Section,
    Unset,
    setting,
)


def _language(name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"\w[\w -]{0,59}", name):
        raise ValueError("expected a language code or a column's name, like en")
    return name


def _joined(names: object) -> object:
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


Language = Annotated[str | None, AfterValidator(_language)]


class ParallelData(FileData):
    source: Language = setting(None, "Language or column to translate from, like en.")
    target: Language = setting(None, "Language or column to translate to, like de.")
    both_directions: bool = setting(False, "Train and score target to source as well.")
    columns: Annotated[tuple[Count, Count] | None, Listed, Unset] = setting(
        None, "Source and target columns of a table with no header, from 1, like 2,1."
    )
    val_set: str | None = setting(
        None, "Part of the name of the validation files, where several sets could be meant."
    )
    test_set: Annotated[str | None, BeforeValidator(_joined)] = setting(
        None, "The same for the test files. Several, like tst2014,tst2015, are also scored apart."
    )
    held_out: Count = setting(3000, "Most source sentences that a missing split takes.")
    encoding: Encoding = setting(None, "Encoding of the text. Absent: as found.")
    max_length: Int = setting(
        128, "Most pieces in a sentence, in training and in a translation.", ge=1, le=8192
    )
    vocabulary: Location | None = setting(
        None, "A SentencePiece model. Absent: one is trained.", resumable=True
    )
    vocabulary_size: Int = setting(
        8000, "Pieces to train. A small corpus gets fewer.", ge=8, le=1_000_000
    )
    vocabulary_sample: Count = setting(100_000, "Most training pairs that pieces are learned from.")
    sample_pairs: Int = setting(6000, "Pairs in the built-in sample.", ge=10, le=10_000_000)

    @model_validator(mode="after")
    def _two_sides(self) -> Self:
        if (self.source is None) != (self.target is None):
            raise ValueError("Set both data.source and data.target, or neither")
        if self.source and self.target and self.source.casefold() == self.target.casefold():
            raise ValueError(f"data.source and data.target are both {self.source}")
        if self.columns and self.columns[0] == self.columns[1]:
            raise ValueError("data.columns names one column twice")
        return self


def _transformer(layers: int, width: int, feedforward: int, heads: int) -> dict[str, Any]:
    sizes = {"layers": layers, "width": width, "feedforward": feedforward, "heads": heads}
    return {f"model.{key}": size for key, size in sizes.items()}


PRESETS: Mapping[str, Mapping[str, Any]] = {
    "transformer": {},
    "transformer-small": {**_transformer(6, 256, 1024, 4), "optim.lr": 1.5e-3},
    "transformer-base": {**_transformer(6, 512, 2048, 8), "optim.lr": 7e-4},
    "transformer-big": {**_transformer(6, 1024, 4096, 16), "model.dropout": 0.3, "optim.lr": 5e-4},
    "hybrid": {"model.width": 256, "model.heads": 12, "model.dropout": 0, "optim.lr": 1e-3},
}
PRETRAINED = {
    "model.label_smoothing": 0,
    "train.batch_size": 16,
    "train.eval_batch_size": 32,
    "train.epochs": 3,
    "optim.lr": 1e-4,
    "optim.warmup": "0.1ep",
}
SAMPLE = {**_transformer(2, 64, 128, 4), "model.dropout": 0, "train.epochs": 5, "optim.lr": 6e-3}
"""The default model, cut down to what the built-in sample needs."""


class TranslatorModel(ModelConfig):
    name: str = setting(
        "transformer",
        f"{', '.join(PRESETS)}, or the name or folder of a Hugging Face sequence-to-sequence "
        "model, which brings its own sizes, dropout and vocabulary.",
        min_length=1,
    )
    revision: str | None = setting(
        None, "Hugging Face: a branch, tag or commit. Absent: main. A run records the commit."
    )
    layers: Int = setting(4, "Layers of the encoder, and of the decoder.", ge=1, le=256)
    width: Int = setting(128, "Width of embeddings and layers.", ge=2, le=16384, multiple_of=2)
    feedforward: Int = setting(256, "Width of a Transformer's feed-forward layers.", ge=1, le=65536)
    heads: Int = setting(4, "Attention heads.", ge=1, le=256)
    dropout: float = setting(0.1, "Dropout.", ge=0, lt=1)
    label_smoothing: float = setting(
        0.1, "Share of each target spread over all pieces.", ge=0, lt=1
    )
    prefix: str | None = setting(
        None,
        "Hugging Face: text before each source, where {source} and {target} are the languages' "
        "English names. Absent: T5's, for a T5. none: no text.",
    )
    codes: Annotated[tuple[str, str] | None, Listed, Unset] = setting(
        None, "Hugging Face: a multilingual model's own language codes, like eng_Latn,deu_Latn."
    )

    @property
    def pretrained(self) -> bool:
        return self.name not in PRESETS

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.name.startswith("transformer") and not self.pretrained and self.width % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.width={self.width}")
        if not self.pretrained and (self.prefix or self.codes):
            raise ValueError("model.prefix and model.codes are for Hugging Face models")
        return self


class Decoding(Section):
    beam: Int = setting(5, "Beam of the test and of predict. 1 is greedy.", ge=1, le=1000)
    length_penalty: float = setting(
        1.0, "A beam's log-probability is divided by its length to this power.", ge=0, le=10
    )
    max_ratio: Annotated[float, Field(gt=0, le=1000)] = setting(
        3.0, "A translation has at most 10 pieces more than this times its source's."
    )


class Predicting(Section):
    """Apart from `decode`, so that a run's recorded test protocol stays true."""

    to: Language = setting(
        None, "predict: the language wanted, of a model with both directions.", resumable=True
    )
    beam: Annotated[Annotated[Count, Field(le=1000)] | None, Unset] = setting(
        None, "predict: the beam. Absent: decode.beam.", resumable=True
    )
    length_penalty: Annotated[Annotated[float, Field(ge=0, le=10)] | None, Unset] = setting(
        None, "predict: the length penalty. Absent: decode.length_penalty.", resumable=True
    )
    encoding: Encoding = setting(
        None, "predict: the input's encoding. Absent: UTF-8, UTF-16 or UTF-32.", resumable=True
    )


class Scoring(Section):
    tokenizer: Literal["auto", "13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none"] = (
        setting("auto", "sacreBLEU's tokeniser. auto follows each language's script.")
    )
    ter: bool = setting(True, "Give the test a TER. On long paragraphs that is slow.")
    lowercase: bool = setting(False, "Score without case.")


class TranslationConfig(Config):
    data: ParallelData = ParallelData()
    model: TranslatorModel = TranslatorModel()
    decode: Decoding = Decoding()
    score: Scoring = Scoring()
    predict: Predicting = Predicting()
