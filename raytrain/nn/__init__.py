"""Layers and functions for any task's models."""

from raytrain.nn.dropout import Dropout
from raytrain.nn.noise import RandnLike

__all__ = ["Dropout", "RandnLike"]
