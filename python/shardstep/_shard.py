"""Intervals of a logical tensor's row-major elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import _core
from ._arguments import integer
from ._communicator import Communicator, core_of
from ._types import StreamLike, TensorLike


def _shape_of(call: str, shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence):
        raise _core.BadTypeError(f"{call}: shape is {shape!r}, expected a sequence of integers")
    return tuple(integer(f"{call}: a size", size, 63) for size in shape)


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements [start, stop) of a tensor of `shape`, with which the contiguous `local` begins.

    Whatever follows them in `local` is padding. Its gradient is a plain tensor shaped like `local`.
    """

    local: TensorLike
    shape: Sequence[int]
    start: int
    stop: int


def part_of(call: str, shard: Shard) -> tuple[tuple[int, ...], int, int]:
    start, stop = (
        integer(f"{call}: a Shard's bound", end, 63) for end in (shard.start, shard.stop)
    )
    return _shape_of(call, shard.shape), start, stop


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
            if isinstance(shard, Shard) and (part := part_of("repartition", shard)) != expected:
                raise _core.BadValueError(
                    f"repartition: shard {rank} has shape, start and stop {part}, "
                    f"expected {expected}"
                )
        tensors = [shard.local if isinstance(shard, Shard) else shard for shard in shards]
        local = self._core.repartition(tensors, new_rank, new_world_size, stream)
        return Shard(local, self.shape, start, stop)

    def __repr__(self) -> str:
        return f"FlatLayout({self.shape}, {self.world_size})"
