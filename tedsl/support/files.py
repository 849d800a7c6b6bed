"""File names, temporary folders, and writing files whole or not at all."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tedsl.errors import CallError

_PREFIX = ".tedsl-scratch-"


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise CallError(f"{path!r:.60} is not a file name", "pass a string or a Path")
    return Path(os.fsdecode(path))


@contextmanager
def scratch() -> Iterator[Path]:
    """A private folder among the temporary files. Any OSError inside is blamed on it."""
    try:
        with locked_folder(Path(tempfile.gettempdir())) as folder:
            yield folder
    except OSError as error:
        raise CallError(
            f"cannot use the temporary folder: {error.strerror or error}",
            "make room in it, or name another in TMPDIR",
        ) from None


@contextmanager
def staging(*paths: Path) -> Iterator[list[Path]]:
    """Names to write instead of `paths`, each in a new folder. They move once all is well.

    The result is what `cp` would give: links are followed, a file keeps its mode and its owner, and
    a pipe or a device is written to. Where a rename gives that result, it happens in one step.
    """
    current = paths[0]
    try:
        with ExitStack() as folders:
            staged = []
            for current in paths:
                check_writable(current)
                home = _renamed_to(current)
                folder = scratch() if home is None else locked_folder(home.parent)
                staged.append(folders.enter_context(folder) / "output")
            current = paths[0]
            try:
                yield staged
                for source, current in zip(staged, paths, strict=True):
                    _publish(source, current)
            except OSError as error:
                raise _unwritable(current, error) from None
    except OSError as error:
        raise _unwritable(current, error) from None


def check_writable(path: Path) -> None:
    """Refuses a name that `cp` could not write to."""
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a directory")
        if path.is_symlink() and not path.exists():
            raise OSError(errno.ENOENT, "it is a link to nothing")
        if not path.exists() and not path.absolute().parent.is_dir():
            raise OSError(errno.ENOENT, "its folder does not exist")
        if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise OSError(errno.EACCES, "you may not write there")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> CallError:
    return CallError(f"cannot write `{path}`: {error.strerror or error}")


def _renamed_to(path: Path) -> Path | None:
    """The real name of the file, if a new file can take its place unnoticed."""
    real = path.resolve()
    if not path.exists():
        return real
    old = path.stat()
    is_plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1
    can_own = os.geteuid() == 0 or (
        old.st_uid == os.geteuid() and old.st_gid in (os.getegid(), *os.getgroups())
    )
    return real if is_plain and can_own and os.access(real.parent, os.W_OK) else None


def _publish(source: Path, path: Path) -> None:
    if (real := _renamed_to(path)) is not None:
        if real.exists():
            old = real.stat()
            os.chown(source, old.st_uid, old.st_gid)
            shutil.copymode(real, source)
        try:
            source.replace(real)
            return
        except OSError as error:
            # A file that is mounted by itself, as containers do, can only be written over.
            if error.errno not in (errno.EBUSY, errno.EXDEV):
                raise
    with source.open("rb") as new, path.open("wb") as file:
        shutil.copyfileobj(new, file)


@contextmanager
def locked_folder(parent: Path) -> Iterator[Path]:
    """A new folder. It is locked while in use, so that one left by a killed process can be told."""
    for each in parent.glob(f"{_PREFIX}*"):
        # An empty one may be so new that it is not yet locked.
        with suppress(OSError), _locked(each) as is_ours:
            if is_ours and any(each.iterdir()):
                shutil.rmtree(each)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name, _locked(Path(name), True):
        Path(name, "in use").touch()
        yield Path(name)


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Says whether it got the lock. Some network file systems cannot lock a folder at all."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        except OSError:
            is_ours = False
        yield is_ours
    finally:
        os.close(handle)
