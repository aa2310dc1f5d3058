"""Compiled arithmetic that the neighbour search and identity scoring share."""
