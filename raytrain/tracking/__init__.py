"""Experiment tracking: mirroring runs into MLflow, and exports. Only this package knows MLflow."""
