"""Hyperparameter search, without Ray or torch: spaces, sampling, scheduling and ranking."""
