"""Answers jobs in this process and, if there are enough, in others beside it.

A worker is a fresh interpreter that imports only tedsl. So the user's script is never run again,
and nothing is inherited from the threads of this process.
"""

import itertools
import marshal
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe

from tedsl.driver.cache.key import is_source_unchanged
from tedsl.driver.nests.jobs import answer
from tedsl.errors import LimitError, TedslError
from tedsl.support.garbage import fewer_collections

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from tedsl.driver.nests.workers import serve; serve(int(sys.argv[1]))"
)
# Each message waits for this process's interpreter lock, so small jobs go this many bytes at once.
_BATCH_BYTES = 30_000


def serve(handle: int) -> None:
    """A worker's whole life. It ends when the other side closes, even by dying."""
    with Connection(handle) as link, fewer_collections(), suppress(EOFError, OSError):
        link.send_bytes(b"ready")
        while True:
            link.send_bytes(marshal.dumps([*map(_tried, marshal.loads(link.recv_bytes()))]))


def _tried(request: bytes, failures: type[Exception] = Exception) -> bytes | None:
    """None if the job fails. Its error would not have the user's names."""
    try:
        return answer(request)
    except failures:
        return None


class Workers(ExitStack):
    """The largest jobs are started first. The processes end with the block."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._waiting: queue.PriorityQueue[tuple[int, int, bytes]] = queue.PriorityQueue()
        self._done: queue.SimpleQueue[tuple[bytes, bytes | None] | int] = queue.SimpleQueue()
        self._count, self._serials = count, itertools.count()

    def start(self) -> None:
        """Where no process or thread can be started, this one does all the work."""
        count, self._count = self._count, 0
        with suppress(OSError, RuntimeError):
            for _ in range(count if count and sys.executable and is_source_unchanged() else 0):
                ours, theirs = Pipe()
                command = [
                    sys.executable,
                    "-c",
                    _PROGRAM,
                    str(theirs.fileno()),
                    *map(str, sys.path),
                ]
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
                with theirs:
                    process = subprocess.Popen(  # type: ignore[call-overload]
                        command, pass_fds=[theirs.fileno()], start_new_session=True, **streams
                    )
                self.callback(self._stop, process)
                threading.Thread(target=self._feed, args=(ours, process), daemon=True).start()

    def _stop(self, process: "subprocess.Popen[bytes]") -> None:
        self._waiting.put((-sys.maxsize, next(self._serials), b""))
        process.kill()
        process.wait()

    def submit(self, request: bytes) -> None:
        self._waiting.put((-len(request), next(self._serials), request))

    def finished(self) -> tuple[bytes, bytes | None]:
        """A job that was submitted, and its answer."""
        if self._done.empty():
            for request in self._batch(is_patient=False):
                return request, _tried(request, TedslError)
        if isinstance(found := self._done.get(), int):
            how = f"was killed by signal {-found}" if found < 0 else f"ended with status {found}"
            raise LimitError(
                f"a process that was compiling part of the program {how}",
                "if the machine ran out of memory, close other programs; then build again",
            )
        return found

    def _batch(self, is_patient: bool) -> Iterator[bytes]:
        size = 0
        with suppress(queue.Empty):
            while size < _BATCH_BYTES and (size == 0 or self._waiting.qsize() > 4):
                yield (request := self._waiting.get(is_patient and not size)[-1])
                size += len(request) or _BATCH_BYTES

    def _feed(self, link: Connection, process: "subprocess.Popen[bytes]") -> None:
        batch: list[bytes] = []
        with link, suppress(EOFError, OSError):
            link.recv_bytes()
            while all(batch := [*self._batch(is_patient=True)]):
                link.send_bytes(marshal.dumps(batch))
                for pair in zip(batch, marshal.loads(link.recv_bytes()), strict=True):
                    self._done.put(pair)
        if batch:
            self._done.put(process.wait())
