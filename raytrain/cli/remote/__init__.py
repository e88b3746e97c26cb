"""A command with --address, which runs on a cluster's head."""
