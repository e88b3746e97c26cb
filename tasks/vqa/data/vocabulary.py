"""All that a model takes from its training data, other than weights."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from raytrain.task import Assets

Head: TypeAlias = Literal["open", "choice", "count"]
FILE = "vocabulary.json"


@dataclass(frozen=True)
class Vocabulary:
    head: Head
    words: list[str]
    answers: list[str]
    """The open head's outputs."""
    mean_count: float
    max_count: int
    clips: int
    clip_frames: int

    @classmethod
    def from_assets(cls, assets: Assets) -> "Vocabulary":
        return cls(**json.loads(assets[FILE]))

    def to_assets(self) -> Assets:
        return {FILE: json.dumps(asdict(self), ensure_ascii=False, indent=0).encode()}
