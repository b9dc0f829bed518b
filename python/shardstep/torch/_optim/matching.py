"""Which of a state dict's groups and entries belong to which of an optimizer's."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from .._names import given_names
from .counters import refusal

Groups = Sequence[dict[str, Any]]


def matched(saved: Groups, own: Groups) -> list[tuple[dict[str, Any], list[Any]]]:
    """For each of `own`, return the saved group with its options, and its parameters' keys.

    The same names match in any order. Otherwise all goes by position, as in torch.
    """
    theirs, ours = _numbered(given_names(list(map(_named, saved)))), _numbered(given_names(own))
    keys = {
        name: key
        for names, group in zip(theirs, saved, strict=True)
        for name, key in zip(names, group["params"], strict=True)
    }
    if len(saved) == len(own) and keys.keys() == {name for names in ours for name in names}:
        order = _order([set(names) for names in theirs], [set(names) for names in ours])
        return [
            (saved[at], [keys[n] for n in names]) for at, names in zip(order, ours, strict=True)
        ]
    sizes = [[len(group["params"]) for group in each] for each in (saved, own)]
    if sizes[0] != sizes[1]:
        raise refusal(f"the groups have {sizes[0]} parameters, expected {sizes[1]}")
    return [(group, list(group["params"])) for group in saved]


def displaced(saved: Groups, own: Groups) -> str | None:
    """Return a name that both have, and that matching by position gives another's state."""
    theirs, ours = (list(chain(*given_names(each))) for each in (list(map(_named, saved)), own))
    if Counter(theirs) == Counter(ours):
        return None
    shared = set(theirs).intersection(ours)
    return next((a for a, b in zip(ours, theirs, strict=False) if a != b and a in shared), None)


def _named(group: dict[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint makes names the keys, and reorders them but not param_names."""
    by_name = all(isinstance(key, str) for key in group["params"])
    return {**group, "param_names": group["params"]} if by_name else group


def _numbered(groups: list[list[str]]) -> list[list[tuple[str, int]]]:
    """Tell equal names apart by the order in which they come."""
    seen = Counter[str]()

    def numbered(name: str) -> tuple[str, int]:
        seen[name] += 1
        return name, seen[name]

    return [list(map(numbered, names)) for names in groups]


def _order(theirs: list[set[tuple[str, int]]], ours: list[set[tuple[str, int]]]) -> list[int]:
    """Return the places of the same groups, or if they are not all the same, their own places."""
    places: dict[frozenset[tuple[str, int]], list[int]] = {}
    for at, names in enumerate(theirs):
        places.setdefault(frozenset(names), []).append(at)
    if Counter(map(frozenset, theirs)) != Counter(map(frozenset, ours)):
        return list(range(len(ours)))
    return [places[frozenset(names)].pop(0) for names in ours]
