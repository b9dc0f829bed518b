"""`moments` and `master_bits`, which say how a parameter's state is stored."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from ... import _core
from ..._core import BadValueError
from ..._rules import ELEMENT_KEYS, FORMAT_OPTIONS, LATER_OPTIONS, PACKED, STEP, format_of, given_or
from .counters import refusal
from .members import Rules

_ALTERNATIVES = {"exp_avg", PACKED}, {"master_remainder", "master_remainder8"}

# In each group of a state dict in format 2: the values of LATER_OPTIONS, defaults included.
STORED = "shardstep_stored"


def drop_defaults(group: dict[str, Any]) -> None:
    """torch.distributed.checkpoint refuses a stored run that lacks one of a group's keys."""
    if isinstance(group.get("master_bits"), np.integer):  # `torch.load` would refuse it.
        group["master_bits"] = int(group["master_bits"])
    for key, default in LATER_OPTIONS.items():
        if key in group and type(group[key]) is type(default) and group[key] == default:
            del group[key]


def mark(groups: Sequence[dict[str, Any]], with_norms: bool) -> int:
    """Say in a state dict's groups how its state is stored, and return the dict's version."""
    stored = [given_or(LATER_OPTIONS, group) for group in groups]
    if not with_norms and all(each == LATER_OPTIONS for each in stored):
        return 1
    for group, each in zip(groups, stored, strict=True):
        group[STORED] = tuple(each.values())
    return 2


def stated_in(saved: Mapping[str, Any], version: int | None) -> Mapping[str, Any] | None:
    """Return the options under which a saved group kept its state, or None if they were lost.

    torch's own dicts state none.
    """
    if version != 2:
        return FORMAT_OPTIONS if version == 1 else {}
    stored = saved.get(STORED)
    return None if stored is None else dict(zip(FORMAT_OPTIONS, stored, strict=False))


def refuse_lost_options(index: int, saved: Mapping[str, Any]) -> None:
    """torch.distributed.checkpoint loads only the keys that a group has, or others on one rank."""
    for (key, default), value in zip(LATER_OPTIONS.items(), saved.get(STORED, ()), strict=False):
        if value != default and key not in saved and key not in FORMAT_OPTIONS:
            raise refusal(
                f"group {index} was saved with {key}={value!r}, which torch.distributed.checkpoint "
                "loads only into a group that has the option; give it to the constructor"
            )


def refuse_mixture(name: str, keys: Set[str], own: Set[str], stated: Set[str] | None) -> None:
    """torch's `set_state_dict` fills a full dict up with this optimizer's own entries.

    One that was saved in another format then shows our zeros beside its step count. The entry has
    `keys`. Our format has `own`, and the one that the dict states has `stated`.
    """
    added = keys if stated is None else (keys & own) - stated
    if added - {STEP} or any(keys >= both for both in _ALTERNATIVES):
        raise refusal(
            f"the state of {json.dumps(name)} was saved with other moments or master_bits, or with "
            "a recipe or spike_sigmas, which torch.distributed.checkpoint cannot convert; resume "
            "with the saved options, and change them through save and load"
        )


def converted(name: str, entry: dict[str, Any], slots: Set[str]) -> dict[str, Any]:
    """Return a loaded entry with the keys of `slots`. Copying it changes a moment's dtype."""
    arrays = {key: entry[key] for key in ELEMENT_KEYS if key in entry}
    if not (foreign := {key: each for key, each in arrays.items() if key not in slots}):
        return entry
    wanted = [key for key in slots if key not in arrays]
    made = _core.convert_state("load_state_dict", name, foreign, wanted)
    kept = {key: each for key, each in entry.items() if not (made and key in foreign)}
    return kept | {key: torch.utils.dlpack.from_dlpack(each) for key, each in made.items()}


class Formats:
    """Those of the parameters that have state, which must not change under it."""

    def __init__(self, rules: Rules = (), params: Iterable[torch.Tensor] = ()) -> None:
        listed: dict[int, tuple[str, dict[str, Any]]] = {}
        for algorithm, group in rules:
            listed |= dict.fromkeys(map(id, group["params"]), (algorithm, format_of(group)))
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
