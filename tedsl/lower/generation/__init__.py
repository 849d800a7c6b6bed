"""Generates each nest's loops from its isl model."""
