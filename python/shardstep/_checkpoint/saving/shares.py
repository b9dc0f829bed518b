"""Which ranks of a save hold the same elements, and which of them writes what."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ... import _core
from ..._errors import CheckpointError, quoted
from ..._state.catalog import Catalog
from ..._state.rank_group import RankGroup
from ..._state.record import LiveParam, Record
from ..files import writer


class Share(NamedTuple):
    """This rank's part in one parameter."""

    live: LiveParam
    position: int  # Among the records.
    start: int  # Where its state's elements come among those that are stored.
    writers: tuple[int, ...]  # The ranks with the same state, which share the work.
    replicas: tuple[int, ...]  # Those with the same weight.


def shares_of(catalog: Catalog, params: Sequence[LiveParam], rank: int) -> list[Share]:
    """Give the records their boxes. The catalog has each state's region, and then each weight's."""
    shares, own = [], {live.name: live for live in params}
    boxes_of = functools.cache(_core.Tiling.boxes)
    for position, (name, (first, *_)) in enumerate(catalog.mentions.items()):
        states, weights = catalog.tiling(name, 0), catalog.tiling(name, 1)
        first.record.boxes, (start, writers) = boxes_of(states), states.share_of(rank)
        if name in own and not first.record.buffer:
            shares.append(
                Share(own[name], position, start, writers or (rank,), weights.share_of(rank)[1])
            )
        elif writers[:1] == (rank,):  # A buffer's first holder writes it, and nothing is compared.
            shares.append(Share(own[name], position, start, (rank,), ()))
    return shares


def pieces_of(shares: Sequence[Share], records: Sequence[Record], rank: int) -> list[writer.Piece]:
    by_writers: dict[tuple[int, ...], list[writer.Piece]] = defaultdict(list)
    for live, position, start, writers, _ in shares:
        by_writers[writers].append((position, start, start + live.state_region.size))
    return [
        piece
        for writers, pieces in by_writers.items()
        for piece in writer.portion(pieces, records, writers.index(rank), len(writers))
    ]


def compare_replicas(shares: Sequence[Share], ranks: RankGroup) -> None:
    """Collective. Refuse weights and pending sums that differ among the ranks that hold them."""
    with ranks.together():
        labels, tensors = [], []
        for live, _, _, writers, replicas in shares:
            name, kind = quoted(live.name), "shard of" if live.shard else "whole weight"
            if len(replicas) > 1:
                labels.append((f"the {kind} {name}", replicas[0]))
                tensors.append((live.weight, live.weight_region.size))
            if len(writers) > 1 and "pending" in live.state:
                labels.append((f"the pending sums of {name}", writers[0]))
                tensors.append((live.state["pending"], live.state_region.size))
        own = list(zip(labels, checksums(tensors), strict=True))
    gathered, first = ranks.gather(own), dict[tuple[str, int], str]()
    with ranks.together():
        for rank, listed in enumerate(gathered):
            for (label, leader), checksum in listed:
                if (expected := first.setdefault((label, leader), checksum)) != checksum:
                    raise CheckpointError(
                        f"the checksum of {label} is {checksum} on rank {rank} but {expected} on "
                        f"rank {leader}, expected the same"
                    )


def checksums(tensors: Sequence[tuple[_core.Tensor, int | None]]) -> list[str]:
    """Of so many first elements of each tensor, or of all. Each is computed where it lies."""
    counted = [(each, math.prod(each.shape) if count is None else count) for each, count in tensors]
    return [f"{digest:016x}" for digest in _core.digests(counted)]
