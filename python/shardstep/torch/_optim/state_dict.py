"""Makes a state dict in torch's layout. docs/formats.md describes the format."""

from typing import Any

import torch

from ..._rules import plain_options
from ..._state import migrate
from ..._state.guard import guard_of
from ..._state.record import Interval
from ..._state.slots import SLOTS
from .._compat import asked_for_unflattened_state, local, spec_of
from .._dtensor import like
from . import dormant
from .counters import add_counters
from .groups import GroupedOptimizer
from .remainder import gatherable
from .zero_part import zero_part


def packed(optimizer: GroupedOptimizer) -> dict[str, Any]:
    """Its tensors are the live ones, or views of them."""
    sync, call = optimizer._sync, optimizer._call("state_dict")
    sync.let_go_if_replaced(call.rules, state := call.state)
    if sync.bound and sync.ranks.comm is None:  # Else it would be collective.
        sync.refresh(call)
    else:
        sync.name_keeper.realign(optimizer.param_groups)
    if sync.early and not sync.bound:
        state = sync.early.shown(call.rules, state)

    groups, entries, indices = [], {}, dict[int, int]()
    by_id = dict(zip(map(id, state), state.values(), strict=True))
    for group in optimizer.param_groups:
        own = [indices.setdefault(key, len(indices)) for key in map(id, group["params"])]
        names = {"param_names": list(group["param_names"])} if "param_names" in group else {}
        groups.append({**plain_options(group), **names, "params": own})
        # The state is row-major, and torch's fused AdamW takes it to be laid out as the weight is.
        if group.get("fused") and not all(param.is_contiguous() for param in group["params"]):
            groups[-1]["fused"] = None
        for index, param in zip(own, group["params"], strict=True):
            if entry := by_id.get(id(param)):
                cut = sync.intervals or spec_of(param)
                entries[index] = (
                    _of_part(entry, param, sync.intervals.get(param)) if cut else {**entry}
                )
    if sync.intervals:
        _mark_strays(entries, [indices.get(id(weight)) for weight in sync.weights])

    guard, result = guard_of(optimizer), {"state": entries, "param_groups": groups}
    add_counters(groups, migrate.mark_format(groups, guard.recent_norms is not None), guard)
    if optimizer._frozen_at_first and asked_for_unflattened_state():
        dormant.take_out(result, optimizer._frozen_at_first)
    return result


def _of_part(
    entry: dict[str, Any], param: torch.Tensor, interval: Interval | None
) -> dict[str, Any]:
    """Show flat state as torch.distributed.checkpoint needs it, to reshard it."""
    result = dict(entry)
    for key in (key for key in entry if key in SLOTS and SLOTS[key].extent == "elements"):
        if spec_of(param):
            result[key] = gatherable(like(param, local(entry[key]).detach(), SLOTS[key].axes))
        elif interval:
            result[key] = zero_part(entry[key].detach(), param.shape + SLOTS[key].axes, interval)
    return result | ({"interval": interval} if interval else {})


def _mark_strays(entries: dict[int, Any], trained: list[int | None]) -> None:
    """Make "interval" a list where it does not follow from the dict's parameters and their order.

    A key of its own would keep torch.distributed.checkpoint from loading earlier checkpoints.
    """
    planned = set(trained)
    in_order = [index for index in entries if index in planned] == trained
    for index, entry in entries.items():
        if "interval" in entry and not (in_order and index in planned):
            entry["interval"] = list(entry["interval"])
