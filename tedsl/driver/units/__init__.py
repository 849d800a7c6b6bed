"""Builds a kernel from a schedule."""

from tedsl.driver.units.building import build
from tedsl.driver.units.built_kernel import BuiltKernel, artifact_of
from tedsl.driver.units.compiling import compile_program
from tedsl.driver.units.reusing import reused
