"""The names that parameters go by in reports and errors."""

import re
from collections.abc import Sequence
from typing import Any

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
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


def named_params(groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        name: param
        for group, names in zip(groups, names_of(groups), strict=True)
        for name, param in zip(names, group["params"], strict=True)
    }
