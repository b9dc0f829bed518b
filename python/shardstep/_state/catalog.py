"""Which ranks hold which regions of each tensor, for `save` and `send_weights`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from .._core import BadValueError, Region, Tiling
from .._errors import quoted, retold
from .rank_group import RankGroup
from .record import Record

# A tensor may have several regions, such as its state's and its weight's.
Listed = tuple[Record, Sequence[Region]]


class Mention(NamedTuple):
    """A tensor as some ranks list it. Most ranks of a job have the same list."""

    ranks: list[int]
    position: int
    record: Record
    groups: Any  # What those ranks gave for their groups.


class Catalog:
    def __init__(self, ranks: RankGroup, own: Sequence[Listed], groups: Any = None) -> None:
        """Collective."""
        # A model has few shapes, so a rank sends each distinct set of regions once.
        specs = [tuple(region.spec for region in regions) for _, regions in own]
        places = {spec: at for at, spec in enumerate(dict.fromkeys(specs))}
        self._regions = ranks.gather([list(places), [places[spec] for spec in specs]])
        listings = ranks.gather([msgspec.to_builtins([record for record, _ in own]), groups])
        alike = defaultdict[int, list[int]](list)
        for rank, listing in enumerate(listings):
            alike[id(listing)].append(rank)
        self.mentions: dict[str, list[Mention]] = {}
        for holders in alike.values():
            records, theirs = listings[holders[0]]
            for position, record in enumerate(msgspec.convert(records, list[Record])):
                self._add(Mention(holders, position, record, theirs))
        self._tilings: dict[object, Tiling] = {}

    def tiling(self, name: str, which: int = 0) -> Tiling:
        """Of each holder's `which`-th region. Tensors that are cut alike share the result."""
        mentions, regions = self.mentions[name], self._regions
        column = [(rank, regions[rank][1][it.position]) for it in mentions for rank in it.ranks]
        if (key := (which, *sorted(column))) not in self._tilings:
            with retold(f"the ranks' shards of {quoted(name)} do not tile it: "):
                held = [(rank, regions[rank][0][place][which]) for rank, place in sorted(column)]
                self._tilings[key] = Tiling(held)
        return self._tilings[key]

    def _add(self, new: Mention) -> None:
        mentions = self.mentions.setdefault(new.record.name, [])
        first = mentions[0] if mentions else new
        if new is first or _described(new.record) == _described(first.record):
            mentions.append(new)
        elif not new.record.buffer:  # Replicas' buffers may differ, and the first rank's counts.
            raise BadValueError(
                f"{quoted(new.record.name)} is {_described(new.record)} on rank {new.ranks[0]} but "
                f"{_described(first.record)} on rank {first.ranks[0]}, expected the same"
            )


def _described(record: Record) -> str:
    text = f"{'trained ' * (record.group is not None)}{record.arrays['weight']} {record.shape}"
    if state := sorted({*record.arrays, *record.tensors} - {"weight"}):
        text += f" with {', '.join(state)}"
    return text if record.step is None else f"{text} at step {record.step}"
