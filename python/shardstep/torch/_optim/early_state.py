"""A torch optimizer's state before its first step, when its parameters may yet be replaced.

Nothing is allocated until someone asks for it, and nothing here keeps a parameter alive. The core
later takes over the tensors that there are.
"""

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ... import _core
from ..._rules import Rules, plain_options, without_rates
from ..._shard import flat_region
from ..._state.slots import SLOTS, STEP, Filling, Slot, SlotTable
from ..._types import Offload
from .._compat import local, spec_of
from .._dtensor import dtype_name, region_of, shape_of
from .._names import listed_once
from .entries import State, home_of, is_blank, is_trained, new_state, slots_in, tensors_of
from .lazy_zeros import lazy_zeros


class EarlyState:
    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._filled: object = None
        self._places: dict[int, tuple[int, int, int]] = {}  # By id: group, position, group's size.

    def remember(self, rules: Rules) -> None:
        """Note where the parameters are, so that state can follow to any that replace them."""
        self._places = {
            id(param): (index, position, len(group["params"]))
            for index, (_, group) in enumerate(rules)
            for position, param in enumerate(group["params"])
        }

    def has_replacements(self, rules: Rules, state: State) -> bool:
        return any(new is not None for _, new in self._unlisted(rules, state))

    def catch_up(self, rules: Rules, state: State) -> None:
        """Hand state on to the parameters that have replaced its own, and drop unfit zeros."""
        for old, new in self._unlisted(rules, state):
            if is_blank(state[old]) and state[old].keys() <= SLOTS.keys():
                del state[old]
            elif new is not None:
                state[new] = _cut_for(new, old, state[old], self._offload)
                del state[old]
        for param, entry in state.items():
            shape, home = local(param).shape, home_of(param, self._offload)
            unfit = any(
                (it.numel(), it.device) != (math.prod(SLOTS[key].shape(shape)), home)
                for key, it in entry.items()
                if key in SLOTS and SLOTS[key].extent == "elements" and torch.is_tensor(it)
            )
            for key in SLOTS if unfit and is_blank(entry) else ():
                entry.pop(key, None)
        self.remember(rules)

    def fill(self, rules: Rules, state: State) -> None:
        """Give the trained parameters every entry that they lack."""
        if self._filled != _outline(rules, state):
            self.catch_up(rules, state)
            for param, slots in trained_slots(rules, state):
                _fill_entry(param, slots, state, self._offload)
            self._filled = _outline(rules, state)

    def shown(self, rules: Rules, state: State) -> State:
        """Return `state` with lazy zeros for what has not been asked for yet."""
        self.catch_up(rules, state)
        promised = {}
        for param, slots in trained_slots(rules, state):
            if state.get(param) or spec_of(param) or not param.numel():
                _fill_entry(param, slots, state, self._offload)
            else:
                promised[param] = _lazy_entry(param, slots, state, self._offload)
        return state | promised

    def _unlisted(self, rules: Rules, state: State) -> list[tuple[torch.Tensor, Any]]:
        """Return those with state that are in no group, each with its replacement if it has one."""
        listed = {id(param) for _, group in rules for param in group["params"]}
        found = []
        for old in (param for param in state if id(param) not in listed):
            index, position, size = self._places.get(id(old), (len(rules), 0, 0))
            params = rules[index][1]["params"] if index < len(rules) else ()
            new = params[position] if size == len(params) > 0 else None
            fits = new is not None and not state.get(new) and shape_of(new) == shape_of(old)
            found.append((old, new if fits else None))
        return found


def _fill_entry(
    param: torch.Tensor, slots: dict[str, Slot], state: State, offload: Offload
) -> None:
    entry = state.setdefault(param, {})
    for key in entry.keys() & SLOTS.keys():
        # A master for another dtype waits for the model to be cast.
        spare = key not in slots and SLOTS[key].completes in (None, dtype_name(param.dtype))
        if spare or (SLOTS[key].extent == "lines" and entry[key].shape != slots[key].axes):
            del entry[key]
    if isinstance(entry.get(STEP), int | torch.Tensor):
        entry[STEP] = torch.as_tensor(entry[STEP], dtype=torch.float64)
    lacking = {key: it for key, it in slots.items() if key not in entry}
    entry.update(new_state(param, lacking, home_of(param, offload)))


def _lazy_entry(
    param: torch.Tensor, slots: dict[str, Slot], state: State, offload: Offload
) -> dict[str, Any]:
    held = weakref.ref(param)

    def live(key: str, allocate: bool) -> torch.Tensor | None:
        if (owner := held()) is not None and allocate and not state.get(owner):
            _fill_entry(owner, slots, state, offload)
        return None if owner is None else state.get(owner, {}).get(key)

    return {
        key: lazy_zeros(
            slot.shape(param.shape),
            getattr(torch, slot.dtype),
            home_of(param, offload),
            functools.partial(live, key),
        )
        for key, slot in slots.items()
    }


def trained_slots(rules: Rules, state: State) -> Iterator[tuple[torch.Tensor, dict[str, Slot]]]:
    table = SlotTable("Optimizer", rules)
    for name, (param, group) in listed_once([group for _, group in rules]).items():
        if is_trained(param, state):
            yield param, table.of(group, dtype_name(param.dtype), shape_of(param), name)


def _outline(rules: Rules, state: State) -> object:
    """Return something that changes whenever `fill` may have work."""
    structure = [
        ([*map(id, group["params"])], str(plain_options(without_rates(group))))
        for _, group in rules
    ]
    return structure, [*map(len, state.values())]


def _cut_for(
    new: torch.Tensor, old: torch.Tensor, entry: dict[str, Any], offload: Offload
) -> dict[str, Any]:
    name, saved = "a parameter that was replaced", tensors_of("a parameter", entry)
    saved = {key: each for key, each in saved.items() if SLOTS[key].extent == "elements"}
    own, theirs = (region_of(name, each) or flat_region(shape_of(each)) for each in (new, old))
    made = new_state(new, slots_in(saved), home_of(new, offload), to_load=True)
    _core.fill_state("Optimizer", [Filling(name, made, own, saved, theirs, 0, local(new), own)])
    return entry | made
