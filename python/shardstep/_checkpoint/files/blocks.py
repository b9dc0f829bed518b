"""Cuts the work on a file into runs of whole blocks, and shares them among threads."""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from ... import _core
from ..format.manifest import LARGEST_BLOCK

S = TypeVar("S")
T = TypeVar("T")

# A source, its first byte, how many bytes, and where they lie in a file or a run.
ByteRange: TypeAlias = tuple[S, int, int, int]
# Told of each further count of bytes that is done.
Meter: TypeAlias = Callable[[int], object]

BLOCK = 1 << 20
RUN = LARGEST_BLOCK
MOST_THREADS = 8


def block_size(total: int) -> int:
    """Return a size that keeps the checksums of `total` bytes within the manifest's limit."""
    return min(max(BLOCK, 1 << (total >> 20).bit_length()), LARGEST_BLOCK)


@dataclass
class Run(Generic[S]):
    """The bytes [start, stop) of a file."""

    start: int
    stop: int
    ranges: list[ByteRange[S]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.stop - self.start


def runs_of(ranges: Iterable[ByteRange[S]], block: int, file_size: int) -> list[Run[S]]:
    """Return runs that cover the blocks which the ranges touch, and no others."""
    runs: list[Run[S]] = []
    for source, first, size, at in sorted(ranges, key=lambda each: each[3]):
        while size > 0:
            start = at - at % block
            if not runs or start > runs[-1].stop or at >= runs[-1].start + RUN:
                runs.append(Run(start, start))
            run = runs[-1]
            taken = min(size, run.start + RUN - at)
            run.ranges.append((source, first, taken, at - run.start))
            first, size, at = first + taken, size - taken, at + taken
            run.stop = min(at + -at % block, file_size)
    return runs


def checksums(data: memoryview, block: int) -> str:
    return "".join(f"{zlib.crc32(data[at : at + block]):08x}" for at in range(0, len(data), block))


class IoPool:
    """Threads with a buffer each. These bound the host memory that a checkpoint takes."""

    def __init__(self, device: str = "cpu", meter: Meter | None = None) -> None:
        self.interruptible = True  # Whether a Ctrl-C that is held ends the work between two runs.
        self.device, self._meter = device, meter
        self._size = min(max(len(os.sched_getaffinity(0)), 2), MOST_THREADS)
        self._buffers: dict[int, _core.HostBuffer] = {}
        self._lock = threading.Lock()

    def buffer(self, size: int, worker: int = 0) -> tuple[_core.HostBuffer, memoryview]:
        """Return a worker's buffer, and its first `size` bytes."""
        if worker not in self._buffers or len(memoryview(self._buffers[worker])) < size:
            self._buffers[worker] = _core.HostBuffer(
                self.device, 1 << size.bit_length() if size < RUN else size
            )
        return self._buffers[worker], memoryview(self._buffers[worker])[:size]

    def work(
        self,
        tasks: Sequence[tuple[T, Run[S]]],
        body: Callable[[T, Run[S], _core.HostBuffer, memoryview], None],
    ) -> None:
        """Call `body` on each run, with a buffer and a view of it that is as long as the run."""
        longest = max((run.size for _, run in tasks), default=0)

        def one(task: tuple[T, Run[S]], worker: int) -> None:
            if self.interruptible:
                _core.HeldInterrupt.deliver()
            buffer, view = self.buffer(longest, worker)
            body(*task, buffer, view[: task[1].size])
            if self._meter:
                with self._lock:
                    self._meter(task[1].size)

        self.each(tasks, one)

    def each(self, tasks: Sequence[T], body: Callable[[T, int], None]) -> None:
        """Call `body(task, worker)`. After a failure, wait for the others and raise the first."""
        waiting, failures = iter(tasks), list[BaseException]()
        # Each is locked while its worker serves. `Thread.join` forgets a thread once interrupted.
        busy = [threading.Lock() for _ in range(min(self._size, len(tasks)) or 1)]

        def serve(worker: int) -> None:
            with busy[worker]:
                try:
                    for task in waiting:
                        if not failures:
                            body(task, worker)
                except BaseException as error:
                    failures.append(error)

        try:
            # An exiting interpreter starts no threads, and a last save must still work.
            with contextlib.suppress(RuntimeError):
                for worker in range(1, len(busy)):
                    threading.Thread(target=serve, args=(worker,), name="shardstep").start()
            serve(0)
        except BaseException as error:
            failures.append(error)
        left = list(busy)
        while left:
            try:
                with left[-1]:
                    left.pop()
            except BaseException as error:  # The files must stay open until all are done.
                failures.append(error)
        if failures:
            raise failures[0]
