"""The queue of `--detach` on one machine: Ray's own, in a cluster on loopback."""
