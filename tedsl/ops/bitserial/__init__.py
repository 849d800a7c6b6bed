"""Convolutions and dense layers on operands of a few bits, by counting bits."""
