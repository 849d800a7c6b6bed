"""Operators that order or pick elements by their values. They are written as statements."""
