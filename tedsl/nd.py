"""TVM's `nd` and devices. An array here is a NumPy array that also has TVM's methods."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl.errors import CallError
from tedsl.target import Target

__all__ = ["Device", "NDArray", "array", "cpu", "device", "empty"]


@dataclass(frozen=True)
class Device:
    """The CPU, which is the only device."""

    device_id: int = 0
    exist = True

    def sync(self) -> None:
        """Returns at once: a call has finished by the time that it returns."""


def cpu(dev_id: int = 0) -> Device:
    """The CPU. The number has no effect."""
    return Device(dev_id)


def device(dev_type: str | Target, dev_id: int = 0) -> Device:
    """The device of a target, or of the name `cpu`."""
    if not isinstance(dev_type, str) or dev_type != "cpu":
        Target(dev_type)
    return Device(dev_id)


class NDArray(np.ndarray):
    """What `array` and `empty` return. Kernels take it like any other NumPy array."""

    @property
    def device(self) -> Any:
        return cpu()

    def numpy(self) -> np.ndarray:
        """A copy, as a plain array."""
        return np.array(self)

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> "NDArray":
        """Copies an array of the same shape into this one, and returns this one."""
        source = np.asarray(source_array)
        if source.shape != self.shape:
            raise CallError(
                f"cannot copy an array of the shape {source.shape} to one of {self.shape}",
                "give them one shape",
            )
        self[...] = source
        return self


def array(arr: Any, device: Device | None = None) -> NDArray:
    """A contiguous copy of `arr`."""
    return np.array(arr, order="C").view(NDArray)


def empty(shape: Any, dtype: Any = "float32", device: Device | None = None) -> NDArray:
    """An uninitialised array. Here and in `array`, `device` has no effect."""
    try:
        return np.empty(shape, dtype).view(NDArray)
    except (MemoryError, TypeError, ValueError) as error:
        raise CallError(
            f"cannot make an array of {shape!r:.60} {dtype!r:.20}", str(error)
        ) from None
