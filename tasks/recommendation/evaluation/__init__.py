"""Ranking items for held-out examples, and scoring the rankings."""
