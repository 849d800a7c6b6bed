"""Links saved objects into a shared library, with the system's C compiler."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from tedsl.errors import TargetError
from tedsl.support.files import as_path, staging

__all__ = ["create_shared"]

_Path = str | os.PathLike[str]


def create_shared(
    output: _Path,
    objects: _Path | Sequence[_Path],
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> None:
    """Links objects that `save` wrote, or C files. `load_module` takes a library of one kernel.

    `options` go to the compiler `cc`, which is `cc` unless told otherwise.
    """
    compiler = shutil.which(cc or "cc")
    if compiler is None:
        raise TargetError(f"`{cc or 'cc'}` is not on PATH", "use export_library, which needs none")
    given = [objects] if isinstance(objects, str | os.PathLike) else objects
    files = [os.path.abspath(as_path(each)) for each in given]
    with staging(as_path(output)) as (staged,):
        command = [compiler, "-shared", "-fPIC", "-pthread", "-o", str(staged), *files]
        done = subprocess.run([*command, *(options or ())], capture_output=True, errors="replace")
        if done.returncode:
            raise TargetError(f"cannot link `{output}`", *done.stderr.strip().splitlines()[:4])
