"""Reading, partitioning and caching the data."""
