"""Targets: which processor a kernel is for, and what that processor can do."""

from tedsl.target.target import Target

__all__ = ["Target"]
