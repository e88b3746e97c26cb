"""Recommendation, with RecBole's protocols."""
