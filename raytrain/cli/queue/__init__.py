"""`--detach` on this machine: queueing a command, and showing it meanwhile."""
