"""Builds a kernel from a schedule."""

from tedsl.driver.build.building import build, build_with_conditions
from tedsl.driver.build.built_kernel import BuiltKernel, artifact_of
from tedsl.driver.build.compiling import compile_program
from tedsl.driver.build.reusing import reused
