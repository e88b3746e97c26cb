"""The translation models."""
