"""Declarations: what to compute, with nothing yet said about how."""
