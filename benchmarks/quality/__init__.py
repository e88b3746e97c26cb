"""Benchmarks of what the models score."""
