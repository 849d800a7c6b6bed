"""Chooses vector instructions for integer expressions, from `target/instructions.py`."""
