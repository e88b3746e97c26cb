"""The Ray launcher, for a private Ray and for a cluster."""
