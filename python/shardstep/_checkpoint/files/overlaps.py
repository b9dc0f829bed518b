"""Where the elements of a region lie among those that a checkpoint has stored."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ... import _core
from ..._core import Region
from ..._shard import box_region, flat_region
from ..._state.record import Boxes, Record
from ..format import dtypes
from .blocks import ByteRange, IoPool
from .reader import Reader, ReadRequest


class Overlap(NamedTuple):
    """A run of stored elements that has some of a region's."""

    start: int
    stored: Region
    first: int | None  # Its place among the region's elements, if it is a run of those too.

    @property
    def stop(self) -> int:
        return self.start + self.stored.size


class Destination(NamedTuple):
    """Where the bytes of an overlap belong: in `tensor`, which begins with `region`."""

    record: Record
    key: str
    overlap: Overlap
    tensor: _core.Tensor | None
    region: Region


def overlaps(record: Record, region: Region) -> list[Overlap]:
    return _overlaps(record.shape, record.boxes, region)


@functools.lru_cache(256)
def _overlaps(shape: tuple[int, ...], boxes: Boxes | None, region: Region) -> list[Overlap]:
    found, base = [], 0
    for stored in _stored(shape, boxes):
        start, stop = stored.hull(region)
        if start < stop:
            run = stored.part(start, stop - start)
            first = 0 if stored == region else None
            if run.is_flat and region.is_flat:
                first = run.interval[0] - region.interval[0]
            found.append(Overlap(base + start, run, first))
        base += stored.size
    return found


@functools.lru_cache(256)
def _stored(shape: tuple[int, ...], boxes: Boxes | None) -> list[Region]:
    return [box_region(shape, box) for box in boxes] if boxes else [flat_region(shape)]


def requests_for(
    record: Record, key: str, region: Region, tensor: _core.Tensor | None
) -> list[ReadRequest[Destination]]:
    return [
        (record, key, each.start, each.stop, Destination(record, key, each, tensor, region))
        for each in overlaps(record, region)
    ]


def carry(
    ranges: Iterable[ByteRange[Destination]],
    buffer: _core.HostBuffer,
    view: memoryview,
    deliver: bool = True,
) -> None:
    """Copy from the buffer to the tensors, or else from them over what the buffer has of them."""
    runs = []
    for (record, key, overlap, tensor, region), first, size, at in ranges:
        assert tensor is not None
        width = dtypes.width(record.arrays[key])
        if overlap.first is not None:
            runs.append((tensor, overlap.first * width + first, size, at))
            continue
        held = _core.elements_in(view[at : at + size], width)
        ends = (tensor, region), (held, overlap.stored.part(first // width, size // width))
        _core.copy_overlap(*ends[not deliver], *ends[deliver])
    (buffer.deliver if deliver else buffer.fetch)(runs)


def read_region(
    reader: Reader, record: Record, key: str, region: Region, pool: IoPool
) -> memoryview:
    """Return those elements of an array, in new memory on the host."""
    width = dtypes.width(record.arrays[key])
    memory = memoryview(bytearray(region.size * width))
    reader.read(requests_for(record, key, region, _core.elements_in(memory, width)), carry, pool)
    return memory
