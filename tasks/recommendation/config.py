"""The settings of recommendation."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self, TypeAlias, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raytrain.config import (
    Config,
    Count,
    Encoding,
    FileData,
    Int,
    Listed,
    Location,
    Names,
    Section,
    TrainConfig,
    Unset,
    setting,
)

from . import models
from .models.base.config import MAX_NEGATIVES, Limit, RecommenderModel
from .models.base.recommender import Recommender

Metric: TypeAlias = Literal[
    "ndcg", "recall", "mrr", "hit", "precision", "map", "coverage", "gini", "popularity", "tail"
]
Flag: TypeAlias = Annotated[bool | None, Unset]
Number: TypeAlias = Annotated[float | None, Unset]
Cutoff: TypeAlias = Annotated[Int, Field(ge=1, le=100_000)]
Column: TypeAlias = Annotated[str | None, BeforeValidator(lambda v: v if v is None else str(v))]
FEWEST_STEPS, MOST_STEPS = 10, 100


def changed(section: Section, names: Iterable[str]) -> list[str]:
    """Return those of these settings that are not at their defaults."""
    usual = type(section)()
    return [name for name in names if getattr(section, name) != getattr(usual, name)]


def _mode(text: str) -> str:
    mode = text.lower().replace("labeled", "labelled")
    sampled = re.fullmatch(r"(uni|pop)([1-9][0-9]{0,8})", mode)
    if mode in ("auto", "full", "given", "labelled") or (
        sampled and int(sampled[2]) <= MAX_NEGATIVES
    ):
        return mode
    raise ValueError(
        f"expected auto, full, given, labelled, or uniN or popN with N up to {MAX_NEGATIVES:,}"
    )


class InteractionData(FileData):
    user: Column = setting(None, "Column of users, by name or number from 1. Absent: recognised.")
    item: Column = setting(None, "Column of items, likewise.")
    rating: Column = setting(None, "Column of ratings or labels, likewise. none: use no ratings.")
    time: Column = setting(None, "Column of times, likewise. none: rows are in order of time.")
    order: Column = setting(
        None, "Column that orders rows of equal time, likewise. none: the file."
    )
    layout: Literal["auto", "table", "lists"] = setting(
        "auto", "table: a row is one interaction. lists: a row is a user and their items."
    )
    negatives: Column = setting(
        None, "File of the test's negatives, from data.path. Absent: NCF's, if any. none: no file."
    )
    attributes: Location | None = setting(
        None,
        "Table or JSON object of each item's attributes, for sequential models. Its other items "
        "join the catalogue.",
        resumable=True,
    )
    attribute_columns: Names = setting((), "That table's columns to use. Absent: all.")
    header: Flag = setting(None, "Whether the table has a header. Absent: as it looks.")
    decimal: Literal["auto", "point", "comma"] = setting("auto", "The tables' decimal mark.")
    day_first: Flag = setting(None, "Whether 01/02/2024 is in February. Absent: as the dates show.")
    encoding: Encoding = setting(
        None,
        "Encoding of the tables. Absent: UTF-8, UTF-16, UTF-32 or Windows-1252, as found.",
        resumable=True,
    )
    on_bad: Literal["error", "skip"] = setting(
        "error", "What to do with a malformed row, or an unreadable or missing rating or time."
    )
    dedupe: Literal["first", "last", "none"] = setting(
        "first", "Which row of a repeated user and item stays, by time. none keeps all."
    )
    min_rating: Number = setting(None, "Lowest rating that is kept.")
    max_rating: Number = setting(None, "Highest rating that is kept.")
    listed_only: bool = setting(False, "Drop ids that the .user or .item file does not list.")
    min_per_user: Count = setting(1, "k-core: fewest interactions of a user.")
    min_per_item: Count = setting(1, "k-core: fewest interactions of an item.")
    max_per_user: Limit = setting(None, "k-core: most interactions of a user.")
    max_per_item: Limit = setting(None, "k-core: most interactions of an item.")
    threshold: Number = setting(None, "eval.mode=labelled: ratings from this one up have label 1.")
    split: Literal["random", "temporal", "leave_one_out", "window"] = setting(
        "random", "How interactions are held out. Sequential models default to leave_one_out."
    )
    per_user: bool = setting(True, "random, temporal: split each user's rows, not all at once.")
    window: Int = setting(1, "window: which one, from 1.", ge=1, le=100_000)
    train_days: float = setting(25, "window: days of training, validation included.", gt=0)
    test_days: float = setting(7, "window: days of test, and of validation.", gt=0)
    offset_days: float = setting(0, "window: days from the first event to the first window.", ge=0)
    shift_days: float = setting(18, "window: days from one window to the next.", gt=0)
    sample_users: Int = setting(500, "Users in the built-in sample.", ge=1, le=1_000_000)

    @model_validator(mode="after")
    def _ranges_are_not_empty(self) -> Self:
        for name in ("rating", "per_user", "per_item"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low is not None and high is not None and low > high:
                raise ValueError(f"data.min_{name}={low:g} is above data.max_{name}={high:g}")
        if sum(share for share in (self.val, self.test) if isinstance(share, float)) >= 1:
            raise ValueError(f"data.val={self.val} and data.test={self.test} leave no training")
        if self.split == "window" and self.val != "none" and self.test_days >= self.train_days:
            raise ValueError("data.train_days must be above data.test_days, which validation takes")
        return self


class Training(TrainConfig):
    fit_batch: bool = setting(
        True,
        f"Change batch_size to give an epoch {FEWEST_STEPS} to {MOST_STEPS} steps, for bpr, neumf "
        "and lightgcn. Off if you set the size.",
    )


class Evaluation(Section):
    mode: Annotated[str, AfterValidator(_mode)] = setting(
        "auto",
        "full ranks all items; uni100 and pop100 sample negatives; given takes the data's own; "
        "labelled scores rows. auto: given if the data has negatives, else full.",
    )
    k: Annotated[tuple[Cutoff, ...], Listed] = setting(
        (10,), "Lengths of the scored lists, like 10,20.", min_length=1, max_length=20
    )
    metrics: Annotated[tuple[Metric, ...], Listed] = setting(
        get_args(Metric), "Ranking metrics. The first, at the first k, is monitored.", min_length=1
    )
    exclude_seen: bool = setting(
        True, "Leave a user's earlier items out of the ranking. Off for sequential models."
    )

    @property
    def negatives(self) -> int:
        """For each held-out item. 0 if none are sampled."""
        return int(self.mode[3:]) if self.mode[:3] in ("uni", "pop") else 0


class Prediction(Section):
    k: Cutoff = setting(10, "Items that `raytrain predict` lists.", resumable=True)
    exclude_seen: bool = setting(True, "Leave out the items that the user has.", resumable=True)
    encoding: Encoding = setting(None, "Encoding of the input. Absent: as found.", resumable=True)


class RecommendationConfig(Config):
    data: InteractionData = InteractionData()
    model: RecommenderModel = Field(default_factory=RecommenderModel)
    train: Training = Training()
    eval: Evaluation = Evaluation()
    predict: Prediction = Prediction()

    @property
    def kind(self) -> type[Recommender]:
        return models.load(self.model.name)

    @property
    def sequences(self) -> bool:
        return self.kind.reads == "sequence"

    @property
    def labelled(self) -> bool:
        return self.eval.mode == "labelled"
