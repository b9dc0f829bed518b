"""Which ranks of a save hold the same elements, and which of them writes what."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _core
from ..._core import Region
from ..._errors import CheckpointError, quoted
from ..._state.rank_group import RankGroup
from ..._state.view import LiveParam
from ..files import writer
from ..format.manifest import Boxes, Record
from .listing import Merged


class Share(NamedTuple):
    """This rank's part in one parameter."""

    member: int
    position: int  # Among the records.
    start: int  # Where its state's elements come among those that are stored.
    writers: tuple[int, ...]  # The ranks with the same state, which share the work.
    replicas: tuple[int, ...]  # Those with the same weight.


class _Cut(NamedTuple):
    boxes: Boxes | None
    start: int
    writers: tuple[int, ...]
    replicas: tuple[int, ...]


def gather_regions(members: Sequence[LiveParam], ranks: RankGroup) -> list[Any]:
    """Collective. A model has few shapes, so ranks send each distinct pair of regions once."""
    pairs = [(each.weight_region.spec, each.state_region.spec) for each in members]
    places = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
    return ranks.gather([list(places), [places[pair] for pair in pairs]])


def shares_of(merged: Merged, regions: Sequence[Any], rank: int) -> list[Share]:
    """Give the records their boxes, and return this rank's shares."""

    @functools.cache
    def cut(shape: tuple[int, ...], column: tuple[tuple[int, int], ...]) -> _Cut | str:
        weights, states = defaultdict[Region, list[int]](list), defaultdict[Region, list[int]](list)
        for holder, place in column:
            for holders, spec in zip((weights, states), regions[holder][0][place], strict=True):
                holders[Region(spec)].append(holder)
        if fault := _core.tiling_fault(shape, list(states)):
            return fault
        flat = all(each.is_flat for each in states)
        boxes = None if flat else tuple(box for each in states for box in each.boxes())
        start, writers, at = 0, [rank], 0
        for region, ranks in states.items():
            if rank in ranks:
                start, writers = region.interval[0] if flat else at, ranks
            at += region.size
        replicas = next(
            (ranks for each, ranks in weights.items() if each.size and rank in ranks), []
        )
        return _Cut(boxes, start, tuple(writers), tuple(replicas))

    shares = []
    for position, (record, mentions) in enumerate(
        zip(merged.parameters, merged.mentions, strict=True)
    ):
        column = [(r, regions[r][1][at]) for listing, at in mentions for r in listing.ranks]
        if isinstance(found := cut(record.shape, tuple(sorted(column))), str):
            raise CheckpointError(
                f"the ranks' shards of {quoted(record.name)} do not tile it: {found}"
            )
        record.boxes = found.boxes
        if record.buffer:  # Its first holder writes it, and nothing is compared.
            if rank != found.writers[0]:
                continue
            found = found._replace(writers=(rank,), replicas=())
        shares += [Share(at, position, *found[1:]) for each, at in mentions if rank in each.ranks]
    return shares


def pieces_of(
    shares: Sequence[Share], members: Sequence[LiveParam], records: Sequence[Record], rank: int
) -> list[writer.Piece]:
    by_writers: dict[tuple[int, ...], list[writer.Piece]] = defaultdict(list)
    for share in shares:
        size = members[share.member].state_region.size
        by_writers[share.writers].append((share.position, share.start, share.start + size))
    return [
        piece
        for writers, pieces in by_writers.items()
        for piece in writer.portion(pieces, records, writers.index(rank), len(writers))
    ]


def compare_replicas(own: Sequence[tuple[str, int, str]], ranks: RankGroup) -> None:
    """Collective. Each is a label, the first of the ranks that hold the same, and a checksum."""
    first: dict[tuple[str, int], str] = {}
    gathered = ranks.gather(own)
    with ranks.together():
        for rank, listed in enumerate(gathered):
            for label, leader, checksum in listed:
                if (expected := first.setdefault((label, leader), checksum)) != checksum:
                    raise CheckpointError(
                        f"the checksum of {label} is {checksum} on rank {rank} but {expected} on "
                        f"rank {leader}, expected the same"
                    )


def checksums(tensors: Sequence[tuple[_core.Tensor, int | None]]) -> list[str]:
    """Of so many first elements of each tensor, or of all. Each is computed where it lies."""
    counted = [(each, math.prod(each.shape) if count is None else count) for each, count in tensors]
    return [f"{digest:016x}" for digest in _core.digests(counted)]
