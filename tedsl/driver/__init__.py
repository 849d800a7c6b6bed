"""Builds kernels, and calls, caches, exports and loads them."""

import time

# A source file that has changed since this moment may differ from the code that is running.
IMPORTED_AT = time.time()
