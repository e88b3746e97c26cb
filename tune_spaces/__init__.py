"""The package for search spaces, installed as `raytrain.tune_spaces`."""
