"""The short ways to a task of your own: `TorchTask` for any data set, `TableTask` for a table."""

from raytrain.simple.huggingface import HuggingFaceConfig, HuggingFaceTask, PretrainedModel
from raytrain.simple.language_model import LanguageModelConfig, LanguageModelTask
from raytrain.simple.lightning.task import LightningTask
from raytrain.simple.shards import Shards
from raytrain.simple.table import (
    BLANK,
    COMMA,
    FACTS,
    IGNORED,
    REPORTED,
    UNKNOWN,
    Answering,
    Columns,
    Rows,
    TableTask,
    positions,
)
from raytrain.simple.torch_task import TorchTask
from raytrain.task import Field, Loss, Scheduled

__all__ = [
    "BLANK",
    "COMMA",
    "FACTS",
    "IGNORED",
    "REPORTED",
    "UNKNOWN",
    "Answering",
    "Columns",
    "Field",
    "HuggingFaceConfig",
    "HuggingFaceTask",
    "LanguageModelConfig",
    "LanguageModelTask",
    "LightningTask",
    "Loss",
    "PretrainedModel",
    "Rows",
    "Scheduled",
    "Shards",
    "TableTask",
    "TorchTask",
    "positions",
]
