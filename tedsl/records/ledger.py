"""A records file that several tuners may use at once, with the trials that each has under way.

A trial under way is a claim: a hidden file beside the records, which its tuner keeps locked. So
the claims of a tuner that was killed lapse, and the next one removes them.
"""

import fcntl
import glob
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tedsl.errors import CallError
from tedsl.records.format import Record, append_records, read_records


class Ledger:
    """With no `path` it keeps nothing. Hold `locked()` around every use but `release`."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._position = path, 0
        self._claims: dict[str, IO[str]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._path is None:
            yield
            return
        try:
            with self._path.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise CallError(f"cannot use the tuning records `{self._path}`", str(error)) from None

    def unread(self) -> list[Record]:
        """The records that have been added by others since the last time."""
        if self._path is None or not self._path.is_file():
            return []
        records = read_records(self._path, self._position)
        self._position = self._path.stat().st_size
        return records

    def append(self, record: Record) -> None:
        """Call `unread` first."""
        if self._path is not None:
            append_records(self._path, [record])
            self._position = self._path.stat().st_size

    def claim(self, trial: Any) -> str:
        """Tells other tuners of a trial, which is JSON. Returns what to give to `release`."""
        if self._path is None or not os.access((real := self._path.resolve()).parent, os.W_OK):
            return ""
        handle, name = tempfile.mkstemp(".claim", f".{real.name:.100}.", real.parent)
        file = self._claims[name] = os.fdopen(handle, "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(trial), file=file, flush=True)
        return name

    def release(self, claim: str) -> None:
        if file := self._claims.pop(claim, None):
            Path(claim).unlink(missing_ok=True)
            file.close()

    def claimed_by_others(self) -> list[Any]:
        if self._path is None:
            return []
        real, trials = self._path.resolve(), []
        for each in real.parent.glob(f".{glob.escape(real.name[:100])}.????????.claim"):
            with suppress(OSError), each.open("r+") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    each.unlink()
                except BlockingIOError:
                    trials += [] if str(each) in self._claims else [json.load(file)]
        return trials
