"""Calls a kernel from Python."""

from tedsl.driver.kernel.calling import Kernel, nest_clocks, signature_of
