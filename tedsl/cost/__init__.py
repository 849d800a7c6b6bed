"""Counts the work of lowered loops, and models the time that it takes on a CPU."""
