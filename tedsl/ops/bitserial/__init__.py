"""Operators on values of a few bits: bit planes, multiplied by `and` and summed by popcount."""

from tedsl.ops.bitserial.operators import bitserial_conv2d, bitserial_dense

__all__ = ["bitserial_conv2d", "bitserial_dense"]
