"""Federated classification, with simulated clients."""
