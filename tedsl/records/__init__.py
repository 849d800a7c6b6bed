"""Tuning records, and the knobs through which operators take their configuration from them."""
