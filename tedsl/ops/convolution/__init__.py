"""Convolutions, with a file for each algorithm."""
