"""Positions, moves, ratings, concepts, game files and engine evaluations. Knows no network."""
