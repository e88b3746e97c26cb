"""`raytrain selftest`: the promises and the speed of the built-in tasks, on this machine."""
