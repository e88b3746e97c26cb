"""LRCE and its encoders."""
