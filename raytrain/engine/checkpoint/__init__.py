"""Saving, loading and averaging checkpoints, and a model's first weights."""
