"""Checking, starting and supervising a run."""
