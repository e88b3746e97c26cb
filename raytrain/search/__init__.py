"""Searches over settings, apart from Ray: spaces, points, the record and the ranking."""
