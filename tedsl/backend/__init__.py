"""The back end: LLVM emission, vector math, threads, and the ways of running machine code."""
