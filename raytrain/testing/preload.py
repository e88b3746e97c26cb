"""Imported by the server that forks a test's commands, so that they need not import these."""

from raytrain.launch.ray.fork_server import preload

preload(["raytrain.driver.resume", "raytrain.driver.evaluate"])
