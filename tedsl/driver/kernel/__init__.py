"""Calls a kernel from Python."""

from tedsl.driver.kernel.calling import Kernel, signature_of
