"""Where the elements of a region lie among those that a checkpoint has stored."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ... import _core
from ..._core import Region
from ..._shard import box_region, flat_region
from ..._state.record import Boxes, Record
from ..format import dtypes
from .blocks import ByteRange
from .reader import ReadRequest


class Destination(NamedTuple):
    """Where a `stored` run of an array belongs: in `tensor`, which begins with `region`."""

    record: Record
    key: str
    stored: Region
    tensor: _core.Tensor | None
    region: Region


def requests_for(
    record: Record, key: str, region: Region, tensor: _core.Tensor | None
) -> list[ReadRequest[Destination]]:
    """Ask for each run of stored elements that has some of the region's."""
    return [
        (record, key, start, start + run.size, Destination(record, key, run, tensor, region))
        for start, run in _runs(record.shape, record.boxes, region)
    ]


def carry(
    ranges: Iterable[ByteRange[Destination]], _: object, view: memoryview, deliver: bool = True
) -> None:
    """Copy from the bytes that were read to the tensors, or else from the tensors over them."""
    for (record, key, stored, tensor, region), first, size, at in ranges:
        assert tensor is not None
        width = dtypes.width(record.arrays[key])
        held = _core.elements_in(view[at : at + size], width)
        ends = (tensor, region), (held, stored.part(first // width, size // width))
        _core.copy_overlap(*ends[not deliver], *ends[deliver])


@functools.lru_cache(256)
def _runs(shape: tuple[int, ...], boxes: Boxes | None, region: Region) -> list[tuple[int, Region]]:
    found, base = [], 0
    for stored in [box_region(shape, box) for box in boxes] if boxes else [flat_region(shape)]:
        start, stop = stored.hull(region)
        if start < stop:
            found.append((base + start, stored.part(start, stop - start)))
        base += stored.size
    return found
