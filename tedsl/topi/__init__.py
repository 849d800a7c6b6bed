"""TVM's operator inventory, as forwards to `tedsl.ops`."""

from tedsl.topi import arm_cpu, nn, testing, utils

__all__ = ["arm_cpu", "nn", "testing", "utils"]
