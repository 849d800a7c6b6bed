"""The driver: building a kernel, checking its calls, timing it and exporting it."""
