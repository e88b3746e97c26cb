"""A standing cluster: its nodes, its capacity and its jobs."""
