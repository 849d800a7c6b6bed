"""The parts of TVM's `contrib` that scripts use to write an intrinsic in C, and to link."""

from tedsl.compute.tvm_names import absent
from tedsl.contrib import cc, clang, utils

__all__ = ["cc", "clang", "utils"]


def __getattr__(name: str) -> object:
    raise absent("contrib", name)
