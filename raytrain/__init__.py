"""Distributed training that neither the worker count nor a crash can change."""

__version__ = "0.1.0"
