"""Shows a long build's steps on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tedsl.ir.printer import printable

_QUIET_SECONDS = 2


@contextmanager
def progress(name: str, steps: int) -> Iterator[Callable[[float], object]]:
    """Gives a function to call with each number of steps that is done."""
    # Importing tqdm takes longer than a small build.
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    layout = "building {desc} {bar:20} {percentage:.0f}% [{elapsed}]"
    options = {"delay": _QUIET_SECONDS, "miniters": 0, "leave": False, "bar_format": layout}
    with tqdm(desc=printable(name), total=steps, **options) as bar:
        yield lambda done: bar.update(min(done, steps - bar.n))
