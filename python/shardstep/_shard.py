"""The part of a logical tensor that a rank holds: a box, or an interval of its elements."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from . import _core
from ._arguments import integer
from ._communicator import Communicator, core_of
from ._types import StreamLike, TensorLike


def _shape_of(call: str, shape: Sequence[int], role: str = "shape") -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise _core.BadTypeError(f"{call}: {role} is {shape!r}, expected a sequence of integers")
    return tuple(integer(f"{call}: a size", size, 63) for size in shape)


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements [start, stop) of a tensor of `shape`, with which the contiguous `local` begins.

    Whatever follows them in `local` is padding. Its gradient is a plain tensor shaped like `local`.
    With an `offset`, `local` is a box there, and the bounds count its own elements: see `box`.
    """

    local: TensorLike
    shape: Sequence[int]
    start: int
    stop: int
    offset: Sequence[int] | None = None

    @classmethod
    def box(cls, local: TensorLike, shape: Sequence[int], offset: Sequence[int]) -> "Shard":
        """Say that `local` lies at `offset` in a tensor of `shape`. It may be empty."""
        size = math.prod(_size_of(local))
        shard = cls(
            local, _shape_of("Shard.box", shape), 0, size, _shape_of("Shard.box", offset, "offset")
        )
        _core.Region(part_of("Shard.box", shard), "Shard.box", "local")
        return shard


def _size_of(local: TensorLike) -> tuple[int, ...]:
    return _core.from_dlpack(local).shape


@functools.lru_cache(1024)
def flat_region(shape: tuple[int, ...], interval: tuple[int, int] | None = None) -> _core.Region:
    """Without an interval it is the whole tensor."""
    return _core.Region((shape, *(interval or (0, math.prod(shape))), None))


def box_region(shape: tuple[int, ...], box: "_core._Box") -> _core.Region:
    return _core.Region((shape, 0, math.prod(box[1]), box))


def part_of(call: str, shard: Shard) -> "_core._Part":
    start, stop = (
        integer(f"{call}: a Shard's bound", end, 63) for end in (shard.start, shard.stop)
    )
    if shard.offset is None:
        return _shape_of(call, shard.shape), start, stop, None
    box = _shape_of(call, shard.offset, "offset"), _size_of(shard.local)
    return _shape_of(call, shard.shape), start, stop, box


class FlatLayout:
    """Cuts a tensor's elements into `world_size` equal runs, the last ones padded."""

    def __init__(self, shape: Sequence[int], world_size: int) -> None:
        self._shape = _shape_of("FlatLayout", shape)
        self._world_size = integer("FlatLayout: world_size", world_size)
        self._core = _core.FlatLayout(self._shape, self._world_size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical tensor's."""
        return self._shape

    @property
    def world_size(self) -> int:
        """How many shards there are."""
        return self._world_size

    @property
    def slots(self) -> int:
        """The elements in each shard, padding included."""
        return self._core.slots()

    def range(self, rank: int) -> tuple[int, int]:
        """Return the rank's (start, stop)."""
        return self._core.range(integer("FlatLayout: rank", rank))

    def partition(self, full: TensorLike, rank: int, *, stream: StreamLike = None) -> Shard:
        """Return a copy of the rank's part of `full`, padded with zeros."""
        start, stop = self.range(rank)
        return Shard(self._core.partition(full, rank, stream), self.shape, start, stop)

    def gather(
        self, local: TensorLike | Shard, comm: Communicator, *, stream: StreamLike = None
    ) -> _core.Tensor:
        """Return the logical tensor, from every rank's shard. Collective."""
        tensor = local.local if isinstance(local, Shard) else local
        return self._core.gather(tensor, core_of("gather", comm), stream)

    def repartition(
        self,
        shards: Sequence[TensorLike | Shard],
        new_rank: int,
        new_world_size: int,
        *,
        stream: StreamLike = None,
    ) -> Shard:
        """Return one shard of another world size, from all of this layout's in rank order."""
        start, stop = FlatLayout(self.shape, new_world_size).range(new_rank)
        for rank, shard in zip(range(self.world_size), shards, strict=False):
            expected = self.shape, *self.range(rank)
            if isinstance(shard, Shard) and (part := part_of("repartition", shard)) != (
                *expected,
                None,
            ):
                raise _core.BadValueError(
                    f"repartition: shard {rank} has shape, start and stop "
                    f"{part if part[3] else part[:3]}, expected {expected}"
                )
        tensors = [shard.local if isinstance(shard, Shard) else shard for shard in shards]
        local = self._core.repartition(tensors, new_rank, new_world_size, stream)
        return Shard(local, self.shape, start, stop)

    def __repr__(self) -> str:
        return f"FlatLayout({self.shape}, {self.world_size})"
