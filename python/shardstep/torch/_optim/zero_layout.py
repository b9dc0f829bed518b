"""Loads ZeRO's state dicts when other parameters are trained than were when they were made.

The ranks' intervals then differ from the saved ones, and state has to move between the ranks. Each
dict notes how its parameters were cut, so that all ranks know this without asking each other.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.dlpack import from_dlpack

from .core_sync import CoreSync
from .hidden import Hidden, revealed
from .matching import matched
from .members import State, tensors_of

KEY = "shardstep_layout"

Groups = Sequence[dict[str, Any]]


def add_layout(saved: Groups, own: Groups, sync: CoreSync) -> None:
    if world := _world_size(sync):
        for group, source in zip(saved, own, strict=True):
            cuts = {
                key: _cut_of(p, sync)
                for key, p in zip(group["params"], source["params"], strict=True)
            }
            group[KEY] = Hidden({"world_size": world, "cuts": cuts}.copy)


def is_misplaced(packed: Mapping[str, Any], own: Groups, sync: CoreSync) -> bool:
    """Whether state has to move. Every rank gets the same answer."""
    saved, cuts = packed.get("param_groups", ()), {}
    for notes in (revealed(group[KEY]) for group in saved if KEY in group):
        if notes.get("world_size") == _world_size(sync):
            cuts.update(notes["cuts"])
    return bool(cuts) and any(
        key in cuts and key in packed["state"] and _cut_of(param, sync) not in (None, cuts[key])
        for (_, keys), group in zip(matched(saved, own), own, strict=True)
        for key, param in zip(keys, group["params"], strict=True)
    )


def move_into_place(entries: State, sync: CoreSync) -> None:
    """Exchange the trained parameters' entries, each with its "interval", for this rank's."""
    trained = {name: entries[p] for name, p in sync.members.trained.items() if p in entries}
    given = {name: (tensors_of(each), each.pop("interval", None)) for name, each in trained.items()}
    for name, moved in sync.core.move_into_place(given).items():
        trained[name].update({key: from_dlpack(tensor) for key, tensor in moved.items()})


def _world_size(sync: CoreSync) -> int | None:
    comm = sync.ranks.comm
    return comm.world_size if comm and sync.ranks.zero and comm.world_size > 1 else None


def _cut_of(param: Any, sync: CoreSync) -> int | None:
    """Return a digest of all ranks' intervals, or None unless it is trained."""
    trained = (name := sync.names.get(param)) in sync.members.trained
    return zlib.crc32(str(sync.core.bounds(name)).encode()) if name and trained else None
