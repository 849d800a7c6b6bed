"""A temporary folder, as TVM's scripts make one."""

import os
import tempfile

__all__ = ["tempdir"]


class TempDirectory:
    """A folder that is removed when this object is dropped."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.temp_dir = self._folder.name

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def remove(self) -> None:
        self._folder.cleanup()

    def __del__(self) -> None:
        self.remove()


def tempdir() -> TempDirectory:
    """A new folder. `relpath(name)` is the path of a file in it."""
    return TempDirectory()
