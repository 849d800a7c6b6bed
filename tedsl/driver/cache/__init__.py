"""Keeps built kernels on disk, by a digest of all that they were built from."""
