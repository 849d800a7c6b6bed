"""The two parts of TVM's `contrib` that scripts use to write an intrinsic in C."""

from tedsl.compute.tvm_names import absent
from tedsl.contrib import clang, utils

__all__ = ["clang", "utils"]


def __getattr__(name: str) -> object:
    raise absent("contrib", name)
