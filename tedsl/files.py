"""File names, and writing files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tedsl.errors import CallError


@contextmanager
def staging(*paths: Path) -> Iterator[list[Path]]:
    """Names to write instead of `paths`, in a new folder. They replace them once all is well."""
    try:
        for path in paths:
            if path.is_dir():
                raise CallError(f"cannot write `{path}`", "it is a directory")
        with tempfile.TemporaryDirectory(prefix=".tedsl-", dir=paths[0].parent.absolute()) as name:
            staged = [Path(name, f"output{at}") for at in range(len(paths))]
            yield staged
            for source, path in zip(staged, paths, strict=True):
                source.replace(path)
    except OSError as error:
        raise CallError(f"cannot write `{paths[0]}`", error.strerror or str(error)) from None


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise CallError(f"{path!r:.60} is not a file name", "pass a string or a Path")
    return Path(os.fsdecode(path))
