"""Imported by the fork server, so that the commands need not import these."""

from raytrain.launch.ray.fork_server import preload

preload(["raytrain.driver.resume", "raytrain.driver.evaluate", "raytrain.simple"])
