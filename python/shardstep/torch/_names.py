"""The names that parameters go by in reports and errors."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from .._positions import by_position
from ._compat import WRAPPER_NAMES

_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPER_NAMES)})\.")
_DATA_PARALLEL = re.compile(r"^(module\.)+")


@functools.lru_cache(1 << 16)
def unwrapped(name: str) -> str:
    """Drop what torch.compile, DDP and activation checkpointing add to a name."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", name))


def given_names(groups: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Return a name for each parameter of each group. Several may have the same."""
    return [
        [unwrapped(str(name)) for name in group.get("param_names", ())]
        if _has_names(group)
        else [by_position(index, position) for position in range(len(group["params"]))]
        for index, group in enumerate(groups)
    ]


def names_of(groups: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Return a distinct name for each parameter of each group."""
    taken: set[str] = set()
    result = given_names(groups)
    if len(set(chain(*result))) == sum(map(len, result)):
        return result
    for index, names in enumerate(result):
        for position in range(len(names)):
            while names[position] in taken:
                names[position] += f" ({by_position(index, position)})"
            taken.add(names[position])
    return result


def listed_once(groups: Sequence[dict[str, Any]]) -> dict[str, tuple[Any, int]]:
    """Return each parameter and the index of its group, by name, from its first listing."""
    found: dict[int, tuple[str, tuple[Any, int]]] = {}
    for index, names in enumerate(names_of(groups)):
        for name, param in zip(names, groups[index]["params"], strict=True):
            found.setdefault(id(param), (name, (param, index)))
    return dict(found.values())


class NameKeeper:
    """Keeps each name with its parameter when a user reorders "params" and not "param_names"."""

    def __init__(self) -> None:
        self._names: dict[int, object] = {}  # By the parameter's id.
        self._lists: set[tuple[str, ...]] = set()  # A list that is not here is the user's choice.

    def realign(self, groups: Sequence[dict[str, Any]]) -> None:
        named = [group for group in groups if group["params"] and _has_names(group)]
        unchanged = [group for group in named if _listed(group) in self._lists]
        kept = [[self._names.get(id(param)) for param in group["params"]] for group in unchanged]
        if Counter(map(str, chain(*kept))) == Counter(chain(*map(_listed, unchanged))):
            for group, names in zip(unchanged, kept, strict=True):
                if names != list(group["param_names"]):
                    group["param_names"] = names
        for group in named:
            self._names.update(zip(map(id, group["params"]), group["param_names"], strict=True))
        # A group that is out of line for now, or absent, may come back with its old list.
        present = {frozenset(_listed(group)) for group in named}
        self._lists = {each for each in self._lists if frozenset(each) not in present}
        self._lists.update(map(_listed, named))


def _has_names(group: dict[str, Any]) -> bool:
    return len(group.get("param_names", ())) == len(group["params"])


def _listed(group: dict[str, Any]) -> tuple[str, ...]:
    return tuple(map(str, group["param_names"]))
