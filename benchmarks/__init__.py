"""Speed, measured against peers and the hardware's limit in one run. See docs/performance.md."""

import os

# These would hold NumPy's BLAS back on some processors. It reads them when it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
