"""The package for cluster deployments, installed as `raytrain.cluster`."""
