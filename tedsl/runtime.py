"""TVM's `runtime`: loading libraries, and the devices that they run on.

The compiler is imported only inside the functions that need it, so that loading never pays for it.
"""

import numbers
from typing import Any

import numpy as np

from tedsl.driver.library import load_module
from tedsl.nd import Device, NDArray, cpu, device

__all__ = ["Device", "NDArray", "const", "convert", "cpu", "device", "load_module"]


def const(value: Any, dtype: Any = None) -> Any:
    """The same as `te.const`."""
    from tedsl import te

    return te.const(value, dtype)


def convert(value: Any) -> Any:
    """A number as a constant, a list or tuple as a list of converted items, and else the value."""
    if isinstance(value, list | tuple):
        return [convert(each) for each in value]
    return const(value) if isinstance(value, numbers.Real | np.bool_) else value


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    from tedsl.compute.tvm_names import absent

    raise absent("runtime", name)
