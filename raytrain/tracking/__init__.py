"""The mirror of a run. Only this package knows MLflow."""
