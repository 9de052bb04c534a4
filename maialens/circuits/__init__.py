"""Circuits: a graph of one run, and an exact account of the difference between two."""
