"""Choosing a model that fits the data, and building it."""

from torch import nn

from raytrain.data.corrections import CorrectedError

from ..config import ClassifierModel, ModelName
from ..data.schema import Kind, Schema
from .dense import Dense
from .images import cifar_resnet, cnn, resnet18, with_group_norm
from .text import RnnClassifier

MODELS_FOR: dict[Kind, tuple[ModelName, ...]] = {
    "images": ("logreg", "mlp", "cnn", "resnet18", "resnet32", "resnet56"),
    "numbers": ("logreg", "mlp"),
    "text": ("rnn",),
}
TINY_SIDE = 16


def choose(wanted: ModelName, schema: Schema) -> ModelName:
    if wanted in MODELS_FOR[schema.kind]:
        return wanted
    if wanted != "auto":
        raise CorrectedError(
            f"model.name={wanted} cannot read {schema.kind}. "
            f"Choose from: {', '.join(MODELS_FOR[schema.kind])}."
        )
    if schema.kind == "text":
        return "rnn"
    if schema.kind == "numbers" or max(schema.shape) <= TINY_SIDE:
        return "mlp"
    return "resnet32" if schema.shape[2] == 3 else "cnn"


def build(config: ClassifierModel, schema: Schema) -> nn.Module:
    """Every model ends in a linear layer named `head`, with a row for each class."""
    name = choose(config.name, schema)
    if name == "rnn":
        return RnnClassifier(schema, config)
    if name == "cnn":
        return cnn(schema, config.width, config.dropout)
    if name.startswith("resnet"):
        depth = {"resnet32": 5, "resnet56": 9}.get(name)
        model = (
            cifar_resnet(schema, depth, config.dropout)
            if depth
            else resnet18(schema, config.dropout)
        )
        return with_group_norm(model) if config.norm == "group" else model
    return Dense(schema, [config.width] * config.layers if name == "mlp" else [], config.dropout)
