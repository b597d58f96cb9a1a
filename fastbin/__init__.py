"""Train binary and 2-8 bit vision networks."""
