"""Reads a checkpoint's files, by checked blocks."""

import bisect
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from ... import _core
from ..._errors import CheckpointError, quoted, touching
from ..._state.record import Record
from ..format import container, dtypes
from ..format.schema import DATA_FILE
from .blocks import ByteRange, IoPool, Run, checksums, runs_of
from .folder import Folder, open_regular
from .nonfinite import Scan

S = TypeVar("S")

# A record, an array's key, an interval of its elements, and what begins with that interval.
ReadRequest: TypeAlias = tuple[Record, str, int, int, S]
Take: TypeAlias = Callable[[list[ByteRange[S]], _core.HostBuffer, memoryview], None]

# So many files stay open, and so stay readable if a save replaces them meanwhile.
_MOST_OPEN = 256


class Reader:
    """Its files are checked as they are first needed. Only `read_bytes` is for other threads."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.manifest = folder, folder.read()
        self._open: dict[int, int] = {}
        self._offsets: dict[int, dict[str, int]] = {}
        self._contents: list[dict[str, tuple[str, int]]] = [{} for _ in self.manifest.files]
        for record in self.manifest.records:
            for part, index in enumerate(record.files):
                count = record.bounds[part + 1] - record.bounds[part]
                for key, dtype in record.arrays.items():
                    self._contents[index][container.label_of(record.name, key)] = dtype, count

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def locate(self, record: Record, key: str, start: int, stop: int) -> Iterator[ByteRange[int]]:
        """Yield each file that holds some of these elements, counting bytes from `start`."""
        width, label = dtypes.width(record.arrays[key]), container.label_of(record.name, key)
        part, at = bisect.bisect_right(record.bounds, start) - 1, start
        while at < stop:
            index, end = record.files[part], min(record.bounds[part + 1], stop)
            offset = self._offsets_in(index)[label] + (at - record.bounds[part]) * width
            yield index, (at - start) * width, (end - at) * width, offset
            part, at = part + 1, end

    def read(self, requests: Iterable[ReadRequest[S]], take: Take[S], pool: IoPool) -> None:
        """Read the blocks that are needed, check them, and pass them to `take`."""
        by_file: dict[int, list[ByteRange[S]]] = defaultdict(list)
        for record, key, start, stop, target in requests:
            for index, first, size, at in self.locate(record, key, start, stop):
                by_file[index].append((target, first, size, at))

        def one(index: int, run: Run[S], buffer: _core.HostBuffer, view: memoryview) -> None:
            self._read_checked(index, run.start, view)
            take(run.ranges, buffer, view)

        files, block = self.manifest.files, self.manifest.block_bytes
        tasks = [
            (index, run)
            for index, ranges in sorted(by_file.items())
            for run in runs_of(ranges, block, files[index].size)
        ]
        pool.work(tasks, one)

    def scan(self, arrays: Iterable[tuple[Record, str]], scan: Scan, pool: IoPool) -> Scan:
        """Check the bytes of whole arrays, and return `scan` once it has seen them."""

        def take(
            parts: list[ByteRange[tuple[Record, str]]], buffer: _core.HostBuffer, _: memoryview
        ) -> None:
            scan.look(buffer, ((*array, size, at) for array, _, size, at in parts))

        self.read(((*array, 0, array[0].size, array) for array in arrays), take, pool)
        return scan

    def verify(self, pool: IoPool) -> Scan:
        """Check every byte of every file, and that the arrays which should be finite are."""
        for index in range(len(self.manifest.files)):
            self._offsets_in(index)  # This checks the header, and that the arrays fill the rest.
        arrays = ((record, key) for record in self.manifest.records for key in record.arrays)
        return self.scan(arrays, Scan(), pool)

    def read_bytes(self, index: int, at: int, into: memoryview) -> None:
        """Read without checking."""
        with self._descriptor(index) as descriptor:
            while into:
                if (count := os.preadv(descriptor, [into], at)) == 0:
                    raise self._damaged(index, f"is truncated at byte {at}")
                into, at = into[count:], at + count

    def _read_checked(self, index: int, start: int, into: memoryview) -> None:
        block = self.manifest.block_bytes
        self.read_bytes(index, start, into)
        found = checksums(into, block)
        expected = self.manifest.files[index].crc32[start // block * 8 :][: len(found)]
        if found != expected:
            at = start + next(i for i, c in enumerate(found) if c != expected[i]) // 8 * block
            raise self._damaged(
                index, f"has been altered: the block at byte {at} fails its checksum"
            )

    @contextlib.contextmanager
    def _descriptor(self, index: int) -> Iterator[int]:
        path = self.folder.path / self.manifest.files[index].name
        descriptor = self._open[index] if index in self._open else open_regular(path)
        try:
            with touching(path, "read"):
                yield descriptor
        finally:
            if index not in self._open:
                os.close(descriptor)

    def _offsets_in(self, index: int) -> dict[str, int]:
        if index not in self._offsets:
            file = self.manifest.files[index]
            if len(self._open) < _MOST_OPEN and index not in self._open:
                self._open[index] = open_regular(self.folder.path / file.name)
            try:
                header = self._checked_header(index)
                self._offsets[index] = container.offsets_of(
                    header, file.size, self._contents[index]
                )
            except CheckpointError:
                raise
            except ValueError as error:
                raise self._damaged(index, f"has been altered: {error}") from None
        return self._offsets[index]

    def _checked_header(self, index: int) -> bytes:
        file, block = self.manifest.files[index], self.manifest.block_bytes
        with self._descriptor(index) as descriptor:
            size = os.fstat(descriptor).st_size
            prefix = os.pread(descriptor, 8, 0)
            # What it says of itself tells a misplaced file from a damaged one.
            name = file.name
            with contextlib.suppress(ValueError):
                unchecked = os.pread(descriptor, container.header_size(prefix, size), 0)
                name = str(container.metadata_of(unchecked).get("file"))
        if name != file.name and (found := DATA_FILE.fullmatch(name)):
            origin = "a copy of" if found[1] == self.manifest.id else "from another save, as"
            raise self._damaged(index, f"is {origin} {quoted(name)}")
        if size != file.size:
            what = "is truncated" if size < file.size else "has been altered"
            raise self._damaged(index, f"{what}: it has {size} bytes, expected {file.size}")
        length = container.header_size(prefix, size)
        blocks = memoryview(bytearray(min(length + -length % block, size)))
        self._read_checked(index, 0, blocks)
        return bytes(blocks[:length])

    def _damaged(self, index: int, problem: str) -> CheckpointError:
        path = self.folder.path / self.manifest.files[index].name
        return CheckpointError(f"{quoted(path)} {problem}")
