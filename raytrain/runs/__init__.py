"""The run folder's format: attempts, metrics, checkpoints and logs. MLflow only mirrors it."""
