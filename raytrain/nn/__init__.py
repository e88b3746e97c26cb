"""Fast layers and functions for any task's models."""
