"""The settings under `model.`, which are checked against the chosen model."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from raytrain.config import Count, Int, Listed, ModelConfig, Unset, setting
from raytrain.errors import suggest

from ... import models

Limit: TypeAlias = Annotated[Count | None, Unset]
Width: TypeAlias = Annotated[Int, Field(ge=1, le=16384)]
MAX_NEGATIVES = 10_000


def _known_model(name: str) -> str:
    if name.lower() not in (known := models.names()):
        raise ValueError(f"expected one of {', '.join(known)}.{suggest(name, known)}".rstrip(".?"))
    return name.lower()


class RecommenderModel(ModelConfig):
    name: Annotated[str, AfterValidator(_known_model)] = setting(
        "bpr", f"The model: {', '.join(models.names())}. Each has defaults of its own."
    )
    width: Width = setting(64, "Width of the embeddings, or of multivae's code.")
    hidden: Width = setting(128, "Width of the GRU, the feed-forward or the hidden layers.")
    mlp: Annotated[tuple[Width, ...], Listed] = setting(
        (128, 64), "neumf: widths of the MLP's layers.", min_length=1, max_length=64
    )
    layers: Int = setting(2, "Layers of lightgcn, sasrec, gru4rec and narm.", ge=1, le=64)
    heads: Count = setting(2, "sasrec: attention heads.")
    dropout: float = setting(0.0, "Dropout.", ge=0, le=0.99)
    l2: float = setting(0.0, "Weight of the L2 term of bpr, lightgcn, als and ease.", ge=0)
    sparse: Annotated[bool | None, Unset] = setting(
        None,
        "Send and update only the rows of users and items that a batch touches. Absent: if the "
        "model allows it, and has over twice the rows that a batch names.",
    )
    negatives: Int = setting(
        1,
        "Negatives for each training target, or for a step's sampled softmax.",
        ge=1,
        le=MAX_NEGATIVES,
    )
    sampling: Literal["uniform", "popular"] = setting("uniform", "How those are drawn.")
    loss: Literal["softmax", "sampled_softmax", "bpr"] = setting(
        "softmax", "Loss of a sequential model."
    )
    history: Int = setting(50, "Latest items that a sequential model reads.", ge=1, le=4096)
    stride: Limit = setting(
        None, "Targets that one pass over a history trains. 1 is RecBole's way. Absent: history."
    )
    kl: float = setting(0.2, "multivae: final weight of the KL term.", ge=0)
    anneal: Count = setting(200_000, "multivae: that weight grows by 1 in this many steps.")
    noise: float = setting(0.01, "multivae: scale of the code's noise. The paper's is 1.", ge=0)
    confidence: float = setting(
        10, "als: an interaction weighs 1 + this, and others 1.", ge=0, le=1e6
    )
    cg_steps: Int = setting(
        2, "als: steps of conjugate gradients for each row in a step.", ge=1, le=1000
    )
    neighbours: Int = setting(100, "itemknn: nearest items that each item keeps.", ge=1, le=10_000)
    shrink: float = setting(0, "itemknn: added to a cosine's divisor, against rare items.", ge=0)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if "heads" in models.load(self.name).uses and self.width % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.width={self.width}")
        if self.stride and self.stride > self.history:
            raise ValueError(f"model.stride={self.stride} is above model.history={self.history}")
        return self
