"""Operators, written in the DSL. Each returns a tensor; `schedule` schedules a graph of them."""

from tedsl.ops.conv.choose import conv2d
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.scheduling import schedule

__all__ = ["conv2d", "dense", "matmul", "schedule"]
