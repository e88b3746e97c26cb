"""The data's schema: input shape, classes and vocabulary. It is stored with the weights."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, Self, TypeAlias

from raytrain.task import Assets

from .features import Feature

FILE = "schema.json"
Kind: TypeAlias = Literal["images", "numbers", "text"]


@dataclass(frozen=True)
class Schema:
    kind: Kind
    shape: list[int]
    """Of one example: (height, width, channels), (numbers,), or (texts,)."""
    classes: list[str]
    mean: list[float] = field(default_factory=list)
    """Of each channel or number in the training split, as is `spread`, its standard deviation."""
    spread: list[float] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """The inputs' names, if they came from a table."""
    words: list[str] = field(default_factory=list)
    """They are numbered from `words.FIRST`."""
    frozen_width: int = 0
    """Of the given word vectors. 0 if the model learns its own."""
    decimal: Literal["point", "comma"] | None = None
    """The training table's mark, for new tables that do not show theirs."""
    features: list[Feature] | None = None
    """How the columns become numbers, unless each is simply one."""
    deep: bool | None = None
    """Whether pixels are floats, which hold more than 8 bits."""
    unlabelled_row: list[str] | None = None
    """The columns but the label, if the training table had no header."""

    def to_assets(self) -> dict[str, bytes]:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return {FILE: json.dumps(given).encode()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        given = json.loads(assets[FILE])
        features = [Feature(**each) for each in given.pop("features", ())]
        return cls(**given, features=features or None)
