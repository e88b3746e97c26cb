"""The built-in tasks, installed as `raytrain.tasks`."""
