"""The names that parameters go by in reports and errors."""

import re
from collections.abc import Sequence
from typing import Any

from ._compat import WRAPPER_NAMES

_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPER_NAMES)})\.")
_DATA_PARALLEL = re.compile(r"^(module\.)+")


def unwrapped(name: str) -> str:
    """Drop what torch.compile, DDP and activation checkpointing add to a name."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", name))


def by_position(group: int, position: int) -> str:
    return f"group{group}.param{position}"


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
        self._names: dict[int, str] = {}  # By the parameter's id, in the order of listing.

    def realign(self, groups: Sequence[dict[str, Any]]) -> None:
        if not all(map(_has_names, groups)):
            return
        found = _names_by_id(groups)
        same = found.keys() == self._names.keys() and [*found.values()] == [*self._names.values()]
        if same and found != self._names:
            for group in groups:
                group["param_names"] = [self._names[id(param)] for param in group["params"]]
        self._names = _names_by_id(groups)


def _has_names(group: dict[str, Any]) -> bool:
    return len(group.get("param_names", ())) == len(group["params"])


def _names_by_id(groups: Sequence[dict[str, Any]]) -> dict[int, str]:
    return {
        id(param): name
        for group in groups
        for param, name in zip(group["params"], group.get("param_names", ()), strict=True)
    }
