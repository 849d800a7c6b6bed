"""Lowers each distinct nest of a program once, on all the cores, and remembers it."""
