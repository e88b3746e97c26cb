"""The comparisons of `make bench`. Each runs the peer and then raytrain."""
