"""Merges the groups and records that the ranks of a save list into those of one manifest."""

import json
from typing import NamedTuple

from ..._core import BadValueError
from ..._state.catalog import Catalog, Mention
from ..._state.record import Record


class Merged(NamedTuple):
    records: list[Record]
    # For each of the manifest's groups: the first rank that has it, and its position there.
    groups: list[tuple[int, int]]


def merge(catalog: Catalog, first_groups: int) -> Merged:
    """Rank 0's `first_groups` groups stay in place. Other ranks add those that they need."""
    places = {(0, at): at for at in range(first_groups)}
    compared = set[tuple[int, int, int, int]]()
    for first, *others in catalog.mentions.values():
        record, own = first.record, first.record.listed_in
        for other in others:
            theirs = other.record.listed_in
            if own is not None and theirs is not None:
                if (pair := (first.ranks[0], own, other.ranks[0], theirs)) not in compared:
                    _compare_options(first, own, other, theirs)
                compared.add(pair)
        if own is not None:
            place = places.setdefault((first.ranks[0], own), len(places))
            record.group, record.frozen_in = (
                (None, place) if record.group is None else (place, None)
            )
    return Merged([first.record for first, *_ in catalog.mentions.values()], list(places))


def _compare_options(first: Mention, own: int, other: Mention, theirs: int) -> None:
    expected, found = (
        {"rule": rule} | {f"option {json.dumps(k)}": json.dumps(v) for k, v in options["dict"]}
        for rule, options in (first.groups[own], other.groups[theirs])
    )
    for label in expected | found:
        if expected.get(label) != found.get(label):
            raise BadValueError(
                f"group {theirs}'s {label} is {found.get(label, 'missing')} on rank "
                f"{other.ranks[0]} but {expected.get(label, 'missing')} on rank {first.ranks[0]}, "
                "expected the same"
            )
