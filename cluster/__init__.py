"""Deployments that `raytrain cluster init` fills in, installed as `raytrain.cluster`."""
