"""Writes a lowered program as LLVM IR."""
