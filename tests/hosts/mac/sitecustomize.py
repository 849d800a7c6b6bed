"""Makes an AArch64 Linux Python answer as one on a Mac does. With this folder on its path, it runs
at start-up, in child processes too.

LLVM then generates Mach-O objects and its real JIT loads them. The C library is still Linux's.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path

import llvmlite.binding as llvm

dyld = runpy.run_path(str(Path(__file__).parents[1] / "dyld.py"))

llvm.get_process_triple = lambda: "arm64-apple-darwin20.0.0"
llvm.get_host_cpu_features = llvm.targets.FeatureMap
llvm.get_host_cpu_name = lambda: "apple-m2"
del os.sched_getaffinity, os.sched_setaffinity


class Library(ctypes.CDLL):
    sysctlbyname = staticmethod(dyld["sysctlbyname"])

    def __new__(cls, name, *args, **options):
        if name and os.path.isfile(name):
            with open(name, "rb") as file:
                if file.read(4) == b"\xcf\xfa\xed\xfe":
                    return dyld["Dylib"](name)
        return super().__new__(cls)


def hide_linux(event, arguments):
    if event in ("open", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])


ctypes.CDLL = Library
sys.addaudithook(hide_linux)
