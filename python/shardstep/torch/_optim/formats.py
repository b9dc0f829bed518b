"""`moments` and `master_bits`, which say how a parameter's state is stored."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ... import _core
from ..._core import BadValueError
from ..._rules import FORMAT_OPTIONS, STATE_KEYS, STEP, format_of
from .members import Rules


def drop_defaults(group: dict[str, Any]) -> None:
    """torch.distributed.checkpoint refuses a stored run that lacks one of a group's keys."""
    for key, default in FORMAT_OPTIONS.items():
        if type(group.get(key)) is type(default) and group[key] == default:
            del group[key]


def converted(name: str, entry: dict[str, Any], slots: Mapping[str, str]) -> dict[str, Any]:
    """Return a loaded entry with the keys of `slots`. Copying it changes a moment's dtype."""
    arrays = {key: entry[key] for key in STATE_KEYS if key in entry and key != STEP}
    if not (foreign := {key: each for key, each in arrays.items() if key not in slots}):
        return entry
    wanted = [key for key in slots if key not in arrays]
    made = _core.convert_state("load_state_dict", name, foreign, wanted)
    kept = {key: each for key, each in entry.items() if not (made and key in foreign)}
    return kept | {key: torch.utils.dlpack.from_dlpack(each) for key, each in made.items()}


class Formats:
    """Those of the parameters that have state, which must not change under it."""

    def __init__(self, rules: Rules = (), params: Iterable[torch.Tensor] = ()) -> None:
        listed = {id(p): (name, format_of(group)) for name, group in rules for p in group["params"]}
        self._known = {id(param): listed[id(param)] for param in params if id(param) in listed}

    def check(self, rules: Rules) -> None:
        for index, (algorithm, group) in enumerate(rules if self._known else ()):
            now = format_of(group)
            for param in group["params"]:
                rule, before = self._known.get(id(param), (None, now))
                if rule == algorithm and before != now:
                    key = next(key for key in now if now[key] != before[key])
                    raise BadValueError(
                        f"group {index}: {key} has changed from {before[key]!r} to {now[key]!r}, "
                        "but it is fixed once there is state; make a new optimizer and load the "
                        "state into it, which converts it"
                    )
