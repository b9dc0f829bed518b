"""The names that parameters go by in reports and errors."""

import re
from collections.abc import Sequence
from typing import Any

from .._compat import WRAPPER_NAMES

_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPER_NAMES)})\.")
_DATA_PARALLEL = re.compile(r"^(module\.)+")


def unwrapped(name: str) -> str:
    """Drop what torch.compile, DDP and activation checkpointing add to a name."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", name))


def by_position(group: int, position: int) -> str:
    return f"group{group}.param{position}"


def names_of(groups: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Return a distinct name for each parameter of each group."""
    taken: set[str] = set()
    result: list[list[str]] = []
    for index, group in enumerate(groups):
        given = group.get("param_names", ())
        names = []
        for position in range(len(group["params"])):
            place = by_position(index, position)
            name = unwrapped(str(given[position])) if len(given) == len(group["params"]) else place
            while name in taken:
                name = f"{name} ({place})"
            taken.add(name)
            names.append(name)
        result.append(names)
    return result


def listed_once(groups: Sequence[dict[str, Any]]) -> dict[str, tuple[Any, int]]:
    """Return each parameter and the index of its group, by name, from its first listing."""
    found: dict[int, tuple[str, tuple[Any, int]]] = {}
    for index, names in enumerate(names_of(groups)):
        for name, param in zip(names, groups[index]["params"], strict=True):
            found.setdefault(id(param), (name, (param, index)))
    return dict(found.values())
