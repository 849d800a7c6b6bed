"""Builds a kernel from a schedule."""

from tedsl.driver.build.building import BuiltKernel, artifact_of, build, compile_program
