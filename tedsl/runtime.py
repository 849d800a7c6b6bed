"""TVM's `runtime`: loading libraries, and the devices that they run on."""

from tedsl.driver.library import load_module
from tedsl.nd import Device, NDArray, cpu, device

__all__ = ["Device", "NDArray", "cpu", "device", "load_module"]
