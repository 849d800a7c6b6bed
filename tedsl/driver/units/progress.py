"""Shows a long build's steps on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tedsl.ir.printer import printable

_QUIET_SECONDS = 2


@contextmanager
def progress(name: str, steps: int) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each step."""
    # Importing tqdm takes longer than a small build.
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from tqdm import tqdm

    layout = "building {desc} {bar:20} {n}/{total} [{elapsed}]"
    options = {"delay": _QUIET_SECONDS, "miniters": 1, "leave": False, "bar_format": layout}
    with tqdm(desc=printable(name), total=steps, **options) as bar:
        yield lambda *_: bar.update()
