"""Benchmarks that kill, move and serve runs, and check the result."""
