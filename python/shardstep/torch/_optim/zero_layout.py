"""Loads ZeRO's state dicts when other parameters are trained than were when they were made.

The ranks' intervals depend on which parameters are trained, and on their order. If a dict shows
others than the optimizer's, state has to move, and every rank sees that without asking the rest.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from .core_sync import CoreSync
from .matching import matched
from .members import State, tensors_of
from .zero_part import ZeroPart

Groups = Sequence[dict[str, Any]]


def mark_strays(entries: State, sync: CoreSync) -> None:
    """Make "interval" a list where it does not follow from the dict's parameters and their order.

    A key of its own would keep torch.distributed.checkpoint from loading earlier checkpoints.
    """
    trained = set(sync.weights)
    in_order = same([param for param in entries if param in trained], sync.weights)
    for param, entry in entries.items():
        if "interval" in entry and not (in_order and param in trained):
            entry["interval"] = list(entry["interval"])


def is_misplaced(
    packed: Mapping[str, Any],
    own: Groups,
    frozen_at_first: Set[str],
    sync: CoreSync,
    replanned: bool,
) -> bool:
    """Whether state may have to move. `replanned` is whether the intervals have just changed."""
    comm, saved, state = sync.ranks.comm, packed.get("param_groups", ()), packed.get("state", {})
    if not (
        comm and sync.ranks.zero and comm.world_size > 1 and any(map(_is_part, state.values()))
    ):
        return False
    params = {
        source.key: param
        for match, group in zip(matched(saved, state, own, frozen_at_first), own, strict=True)
        for source, param in zip(match.sources, group["params"], strict=True)
        if source
    }
    keys = [key for group in saved for key in group["params"] if _is_part(state.get(key, {}))]
    planned = [params.get(key) for key in keys if not isinstance(state[key].get("interval"), list)]
    return replanned or not same(planned, sync.weights)


def move_into_place(entries: State, sync: CoreSync) -> None:
    """Exchange the trained parameters' entries, each with its "interval", for this rank's."""
    trained = {name: entries[p] for name, p in sync.members.trained.items() if p in entries}
    given = {name: (tensors_of(each), each.pop("interval", None)) for name, each in trained.items()}
    for name, moved in sync.core.move_into_place(given).items():
        trained[name].update({key: from_dlpack(tensor) for key, tensor in moved.items()})


def same(params: Sequence[torch.Tensor | None], others: Sequence[torch.Tensor]) -> bool:
    return list(map(id, params)) == list(map(id, others))


def _is_part(entry: Mapping[str, Any]) -> bool:
    return "interval" in entry or any(isinstance(value, ZeroPart) for value in entry.values())
