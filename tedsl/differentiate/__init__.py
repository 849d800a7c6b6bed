"""`te.gradient`: derives the stages of a gradient from those of a declaration."""
