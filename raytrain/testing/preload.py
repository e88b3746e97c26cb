"""Imported by the server that forks a test's commands, so that they need not import these."""

from raytrain.launch.fork_server import preload

preload(["raytrain.launch.resume", "raytrain.launch.scoring"])
