"""Writes a schedule as loops, or as the Python that makes it."""
