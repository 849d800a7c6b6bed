"""Convolutions and dense layers on 8-bit integers, with exact int32 results."""
