"""Scheduling primitives. Each checks its arguments, checks legality, and returns a new state."""
