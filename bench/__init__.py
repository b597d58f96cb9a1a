"""Timings, counts and accuracy rows, the peers that they compare with, and the tables made from them."""
