"""Matches a tile of loops against an intrinsic, for `tensorize`."""
