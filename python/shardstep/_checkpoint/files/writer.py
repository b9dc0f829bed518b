"""Decides which file holds what, and writes safetensors files."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from ... import _core
from ..._errors import CheckpointError, quoted, touching
from ..._state.record import Record
from ..format import container, dtypes
from ..format.manifest import File, Manifest
from .blocks import ByteRange, IoPool, Run, checksums, runs_of
from .folder import Folder, data_name

S = TypeVar("S")

# A position among a manifest's records, and an interval of that record's elements.
Piece: TypeAlias = tuple[int, int, int]
# Copies ranges of their sources into a buffer, which the view shows.
Fill: TypeAlias = Callable[[list[ByteRange[S]], _core.HostBuffer, memoryview], None]

# A file takes one writer at a time, so a rank with much to write has several.
LANE_BYTES = 128 << 20
MOST_LANES = 8
_MOST_OPEN = 16


def portion(
    pieces: Sequence[Piece], records: Sequence[Record], index: int, count: int
) -> list[Piece]:
    """Lay the pieces end to end, and return the index-th of `count` parts with equal bytes."""
    total = _bytes_of(pieces, records)
    low, high = total * index // count, total * (index + 1) // count
    taken, at = [], 0
    for position, start, stop in pieces:
        width = dtypes.total_width(records[position].arrays)
        first, last = (min(max(start + (end - at) // width, start), stop) for end in (low, high))
        if first < last:
            taken.append((position, first, last))
        at += (stop - start) * width
    return taken


def _bytes_of(pieces: Sequence[Piece], records: Sequence[Record]) -> int:
    return sum(
        (stop - start) * dtypes.total_width(records[at].arrays) for at, start, stop in pieces
    )


@dataclass
class Draft(Generic[S]):
    """A file that is to be written."""

    path: Path
    header: bytes
    ranges: list[ByteRange[S]]
    mode: int
    pieces: list[Piece] = field(default_factory=list)
    crc32: dict[int, str] = field(default_factory=dict)  # By the start of each run.

    @property
    def size(self) -> int:
        return len(self.header) + sum(size for _, _, size, _ in self.ranges)

    def written(self) -> tuple[File, list[Piece]]:
        crc32 = "".join(text for _, text in sorted(self.crc32.items()))
        return File(self.path.name, self.size, crc32), self.pieces


def drafts_for(
    folder: Folder,
    manifest: Manifest,
    rank: int,
    pieces: Sequence[Piece],
    source: Callable[[int, str], tuple[S, int]],
) -> list[Draft[S]]:
    """Return a rank's files. `source(position, key)` gives an array's, and its first element."""
    records, drafts = manifest.records, []
    lanes = min(-(-_bytes_of(pieces, records) // LANE_BYTES), MOST_LANES)
    for lane in range(lanes):
        arrays, own = [], portion(pieces, records, lane, lanes)
        for position, start, stop in own:
            for key, dtype in records[position].arrays.items():
                holder, origin = source(position, key)
                first = (start - origin) * dtypes.width(dtype)
                label = container.label_of(records[position].name, key)
                arrays.append(container.Array(label, dtype, (stop - start,), holder, first))
        name = data_name(manifest.id, rank, lane)
        drafts.append(
            Draft(folder.path / name, *container.lay_out(arrays, {"file": name}), folder.mode, own)
        )
    return drafts


def enter(manifest: Manifest, written: Iterable[tuple[File, Sequence[Piece]]]) -> None:
    """List every rank's files in the manifest, whose records have none yet."""
    records, parts = manifest.records, []
    for file, pieces in written:
        parts += [(*piece, len(manifest.files)) for piece in pieces]
        manifest.files.append(file)
    for position, start, stop, index in sorted(parts):
        _check_end(records[position], start)
        records[position].files.append(index)
        records[position].bounds.append(stop)
    for record in records:
        _check_end(record, record.size)


def _check_end(record: Record, expected: int) -> None:
    if record.bounds[-1] != expected:
        raise CheckpointError(
            f"the ranks' shards of {quoted(record.name)} do not tile it: "
            f"one ends at {record.bounds[-1]}, expected {expected}"
        )


def write(drafts: Sequence[Draft[S]], block: int, fill: Fill[S], pool: IoPool) -> None:
    """Create the files, and sync them."""
    for at in range(0, len(drafts), _MOST_OPEN):
        with contextlib.ExitStack() as stack:
            opened = [(draft, _create(draft, stack)) for draft in drafts[at : at + _MOST_OPEN]]
            _write_open(opened, block, fill, pool)


def _create(draft: Draft[S], stack: contextlib.ExitStack) -> int:
    stack.enter_context(touching(draft.path, "write"))
    descriptor = os.open(draft.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, draft.mode)
    stack.callback(os.close, descriptor)
    return descriptor


def _write_open(
    opened: list[tuple[Draft[S], int]], block: int, fill: Fill[S], pool: IoPool
) -> None:
    def put(
        file: tuple[Draft[S], int], run: Run[S | None], buffer: _core.HostBuffer, view: memoryview
    ) -> None:
        draft, descriptor = file
        header = draft.header[run.start : run.stop]
        view[: len(header)] = header
        fill([(source, *rest) for source, *rest in run.ranges if source is not None], buffer, view)  # type: ignore[misc]
        draft.crc32[run.start] = checksums(view, block)
        with touching(draft.path, "write"):
            done = 0
            while done < run.size:
                done += os.pwrite(descriptor, view[done:], run.start + done)
            # This starts the disk on these pages now, and not at the sync.
            os.posix_fadvise(descriptor, run.start, run.size, os.POSIX_FADV_DONTNEED)

    def sync(file: tuple[Draft[S], int], _: int) -> None:
        with touching(file[0].path, "write"):
            os.fsync(file[1])

    lanes = []
    for draft, descriptor in opened:
        ranges: list[ByteRange[S | None]] = [(None, 0, len(draft.header), 0), *draft.ranges]
        lanes.append([((draft, descriptor), run) for run in runs_of(ranges, block, draft.size)])
    pool.work([task for turn in itertools.zip_longest(*lanes) for task in turn if task], put)
    pool.each(opened, sync)
