"""All that a worker runs."""
