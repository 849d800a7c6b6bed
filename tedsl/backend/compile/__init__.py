"""Turns LLVM IR into objects, executables and shared libraries."""
