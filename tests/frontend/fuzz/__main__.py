"""`python -m tests.frontend.fuzz --graphs 5000`: random graphs against NumPy and onnxruntime."""

import argparse
import sys
import traceback
from collections import Counter

from tests.frontend.fuzz.compare import check

parser = argparse.ArgumentParser("python -m tests.frontend.fuzz", description=__doc__)
parser.add_argument("--graphs", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0, help="that of the first graph")
parser.add_argument("--target", default="llvm")
options = parser.parse_args()

counts = Counter()
for seed in range(options.seed, options.seed + options.graphs):
    try:
        counts += check(seed, options.target)
    except Exception:
        counts["failures"] += 1
        print(f"FAILED seed {seed}\n{traceback.format_exc(-3)}", flush=True)
print(*(f"{count} {name}" for name, count in counts.items()), sep="\n")
sys.exit(bool(counts["failures"]))
