"""This process and its subprocesses."""
