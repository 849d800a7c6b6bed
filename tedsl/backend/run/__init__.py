"""Runs machine code: by JIT on the thread pool, or in the emulator."""
