"""Launchers, which start the ranks of a function: on this machine, under torchrun or on Ray."""
