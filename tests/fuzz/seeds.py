"""Runs a fuzzer over a range of seeds, from its command line."""

import traceback


def check_seeds(first, count, check):
    """Reports each failure, with any notes on its exception. Returns the exit status."""
    failures = 0
    for done, seed in enumerate(range(first, first + count), 1):
        try:
            check(seed)
        except Exception:
            failures += 1
            print(f"=== {seed}\n{traceback.format_exc(-3)}", flush=True)
        if done % 100 == 0 or done == count:
            print(f"{done} programs from {first}, {failures} failed", flush=True)
    return int(failures > 0)
