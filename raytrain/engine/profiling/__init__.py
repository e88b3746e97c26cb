"""What the ranks of `raytrain profile` run. An ordinary run uses none of it."""
