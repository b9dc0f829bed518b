"""Merges what the ranks of a save hold into one list of groups, parameters and tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._errors import CheckpointError, quoted
from ..format.manifest import Record
from ..format.values import with_tensors


class Item(NamedTuple):
    """A parameter or a buffer, as a rank tells the others of it."""

    name: str
    shape: Sequence[int]
    arrays: dict[str, str]
    group: int | None
    step: int | None
    whole: dict[str, Any]  # The shapes of the state that has its own.
    traits: dict[str, Any]  # As in Record.

    @property
    def listed_in(self) -> int | None:
        return self.traits["frozen_in"] if self.group is None else self.group


@dataclass
class Listing:
    """What a rank has, without its regions. Most ranks of a job have the same."""

    groups: list[tuple[str, Any]]  # Encoded, with positions among `tensors`.
    tensors: list[tuple[Any, str, str, str]]  # The options': a shape, dtype, home and checksum.
    parameters: list[Item]
    ranks: list[int] = field(default_factory=list)

    def facts(self, position: int) -> dict[str, str]:
        """Describe a parameter, for comparison with another rank's."""
        name, shape, arrays, group, step, whole, _ = self.parameters[position]
        role, state = (
            "frozen" if group is None else "trained",
            ", ".join(sorted({*arrays, *whole} - {"weight"})),
        )
        return {
            f"weight {quoted(name)}": f"{role} {arrays['weight']} {tuple(shape)}",
            f"the state of {quoted(name)}": f"{state} at step {step}",
        }

    def options(self, group: int) -> dict[str, str]:
        algorithm, encoded = self.groups[group]
        pairs = with_tensors(encoded, lambda at: self.tensors[at][3])["dict"]
        return {"rule": algorithm} | {f"option {json.dumps(k)}": json.dumps(v) for k, v in pairs}


@dataclass
class Merged:
    groups: list[tuple[str, Any]] = field(default_factory=list)
    parameters: list[Record] = field(default_factory=list)
    # For each parameter: the listings that have it, and its position in each.
    mentions: list[list[tuple[Listing, int]]] = field(default_factory=list)
    # The options' tensors of later listings: the rank that writes each, and its position there.
    tensors: list[tuple[int, int, Record]] = field(default_factory=list)


def merge(gathered: Sequence[Any], first_tensors: int) -> Merged:
    """Rank 0's groups and its `first_tensors` tensors stay in place. Others add what is new."""
    listings: dict[int, Listing] = {}
    for rank, each in enumerate(gathered):
        if id(each) not in listings:
            listings[id(each)] = Listing(each[0], each[1], [Item(*item) for item in each[2]])
        listings[id(each)].ranks.append(rank)
    merged, positions = Merged(), dict[str, int]()
    for listing in listings.values():
        first = listing.ranks[0] == 0
        places = {at: at for at in range(len(listing.groups))} if first else {}
        compared = set[tuple[int, int, int]]()
        for position, item in enumerate(listing.parameters):
            if item.name in positions:
                mentions = merged.mentions[positions[item.name]]
                if not item.traits["buffer"]:
                    _compare(mentions[0], (listing, position), compared)
                # Replicas' buffers may differ in any way, and the first rank's counts.
                if mentions[0][0].facts(mentions[0][1]) == listing.facts(position):
                    mentions.append((listing, position))
                continue
            record = Record(
                item.name, tuple(item.shape), item.arrays, step=item.step, **item.traits
            )
            if item.listed_in is not None:
                place = places.setdefault(item.listed_in, len(merged.groups) + len(places))
                record.group, record.frozen_in = (
                    (None, place) if item.group is None else (place, None)
                )
            positions[item.name] = len(merged.parameters)
            merged.parameters.append(record)
            merged.mentions.append([(listing, position)])
        base = 0 if first else first_tensors + len(merged.tensors)
        for algorithm, encoded in (listing.groups[at] for at in places):
            merged.groups.append((algorithm, with_tensors(encoded, base.__add__)))
        for at, (shape, dtype, home, _) in enumerate(
            listing.tensors if places and not first else ()
        ):
            record = Record(str(base + at), tuple(shape), {"tensor": dtype}, home=home)
            merged.tensors.append((listing.ranks[0], at, record))
    return merged


def enter_whole_state(merged: Merged, base: int) -> list[tuple[int, int, str, Record]]:
    """Give the state that has a shape of its own the positions from `base` on, among the tensors.

    Return for each the rank that writes it, its member there, its key and its record.
    """
    entered = list[tuple[int, int, str, Record]]()
    for parameter, ((listing, member), *_) in zip(merged.parameters, merged.mentions, strict=True):
        for key, shape in listing.parameters[member].whole.items():
            position = parameter.tensors[key] = base + len(entered)
            record = Record(str(position), tuple(shape), {"tensor": "float32"}, home="cpu")
            entered.append((listing.ranks[position % len(listing.ranks)], member, key, record))
    return entered


def _compare(
    first: tuple[Listing, int], other: tuple[Listing, int], compared: set[tuple[int, int, int]]
) -> None:
    def check(prefix: str, expected: dict[str, str], found: dict[str, str]) -> None:
        for label in expected | found:
            if expected.get(label) != found.get(label):
                raise CheckpointError(
                    f"{prefix}{label} is {found.get(label, 'missing')} on rank {other[0].ranks[0]} "
                    f"but {expected.get(label, 'missing')} on rank {first[0].ranks[0]}, "
                    "expected the same"
                )

    check("", first[0].facts(first[1]), other[0].facts(other[1]))
    own, theirs = (listing.parameters[position].listed_in for listing, position in (first, other))
    if own is not None and theirs is not None and (id(first[0]), own, theirs) not in compared:
        compared.add((id(first[0]), own, theirs))
        check(f"group {theirs}'s ", first[0].options(own), other[0].options(theirs))
