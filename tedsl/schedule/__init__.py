"""Schedules: the primitives that rewrite loops, and the isl model that proves them safe."""
