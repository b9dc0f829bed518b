"""Finds what surrounds an optimizer's parameters: their model, and the wrappers around both.

Nothing leads from a tensor to its module, or from an optimizer to its wrapper, so this searches the
heap. That takes tens of milliseconds, so an optimizer does it until its first step, and no more.
"""

import gc
import json
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _core
from .._core import BadValueError
from ._communicator import is_distributed
from ._compat import (
    ddp_averages_all,
    ddp_parameters,
    ddp_progress,
    fsdp1_handle_type,
    fsdp1_shards,
    is_fsdp1_parameter,
)
from ._model import Model

T = TypeVar("T")


@dataclass(frozen=True)
class Slicer:
    """A wrapper that hands the optimizer a part of the model, with no word of the rest."""

    gives: str
    cure: str
    cuts: bool = True  # Whether the pieces are flat, and not whole parameters.
    clips_with: str = ""
    saves_with: str = ""

    def refuse(self, needing_the_whole: str, its_own: str = "") -> NoReturn:
        cure = f"use {its_own} instead, or {self.cure}" if its_own else self.cure
        raise BadValueError(f"{self.gives}, and {needing_the_whole} needs to see the whole; {cure}")

    def check(self, guard: Mapping[str, Any], has_muon: bool) -> None:
        if guard["max_grad_norm"]:
            self.refuse("max_grad_norm", self.clips_with)
        for key in filter(guard.__getitem__, ("spike_sigmas", "track_norms")):
            self.refuse(key)
        if guard["loss_scale"] == "dynamic":
            self.refuse("a dynamic loss_scale")
        if has_muon and self.cuts:
            self.refuse("Muon")


_DEEPSPEED = Slicer(
    "DeepSpeed hands the optimizer flat pieces of the parameters, one at a time",
    "train without DeepSpeed, with zero=True or fully_shard",
    clips_with="gradient_clipping in its configuration",
    saves_with="its engine's save_checkpoint and load_checkpoint",
)
# By the name of a base class of the wrapper.
_SLICERS = {
    "ZeROOptimizer": _DEEPSPEED,
    "FP16_Optimizer": _DEEPSPEED,
    "ZeroRedundancyOptimizer": Slicer(
        "ZeroRedundancyOptimizer gives each rank's optimizer only some of the parameters",
        "replace it with zero=True",
        cuts=False,
        clips_with="clip_grad_norm_",
        saves_with="its consolidate_state_dict",
    ),
}


@dataclass(frozen=True)
class Surroundings:
    model: Model | None = None
    ddp: "weakref.ref[DistributedDataParallel] | None" = None
    slicer: Slicer | None = None


def look_around(
    optimizer: object, params: Mapping[str, torch.Tensor], model: Model | None
) -> Surroundings:
    """`model` is one that is known already, which in a single process saves the search."""
    sample = next((each for each in params.values() if isinstance(each, nn.Parameter)), None)
    if not is_distributed() and (model or sample is None):
        return Surroundings(model)

    def search() -> Surroundings:
        found = _alive(lambda kind: issubclass(kind, nn.Module) or bool(_slicer_of(kind)), sample)
        modules = [each for each in found if isinstance(each, nn.Module)]
        ids = set(map(id, params.values()))
        ddps = (each for each in modules if isinstance(each, DistributedDataParallel))
        ours = (each for each in ddps if ids.intersection(map(id, ddp_parameters(each))))
        several = (each for each in ours if is_distributed() and each.process_group.size() > 1)
        ddp = max(several, key=ddp_averages_all, default=None)
        wrappers = (each for each in found if id(optimizer) in map(id, vars(each).values()))
        slicer = next(filter(None, map(_slicer_of, map(type, wrappers))), None)
        return Surroundings(
            Model.around(params, modules),
            None if ddp is None else weakref.ref(ddp),
            slicer or fsdp1_among(params),
        )

    if (around := search()).ddp is None:
        return around
    gc.collect()  # A wrapper that the program has dropped may linger on some ranks only.
    return around if around.ddp() else search()


def ddps_that_have_run(params: Mapping[str, torch.Tensor]) -> set[tuple[int, ...]]:
    """Return the progress of each, for an optimizer that is being made."""
    sample = next(iter(params.values()), None)
    found = instances_of(DistributedDataParallel, sample) if is_distributed() else ()
    return set(filter(any, map(ddp_progress, found)))


def fsdp1_among(params: Mapping[str, torch.Tensor]) -> Slicer | None:
    """Whether FSDP1 has cut one of them among several ranks. Only its handle knows that."""
    flat = {name: param for name, param in params.items() if is_fsdp1_parameter(param)}
    handles = instances_of(fsdp1_handle_type()) if flat else []
    shards = {id(param) for handle in handles for param in fsdp1_shards(handle)}
    for name in (name for name, param in flat.items() if id(param) in shards):
        gives = f"weight {json.dumps(name)} is a flat shard of FullyShardedDataParallel's"
        return Slicer(gives, "shard the model with fully_shard instead")
    return None


def calling_slicer() -> Slicer | None:
    """Return the wrapper that is constructing the optimizer, if one is."""
    # Reading the locals of the user's own frames would keep their present values alive.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    ours = (
        it for it in frames if it.f_globals.get("__name__", "").startswith(("torch.", "deepspeed."))
    )
    owners = (frame.f_locals.get("self") for frame in ours)
    return next(filter(None, map(_slicer_of, map(type, owners))), None)


def calling_modules() -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}


def instances_of(kind: type[T], sample: object = None) -> list[T]:
    return _alive(lambda each: issubclass(each, kind), sample)


def _slicer_of(kind: type) -> Slicer | None:
    return next(
        (_SLICERS[each.__name__] for each in kind.__mro__ if each.__name__ in _SLICERS), None
    )


def _alive(is_wanted: Callable[[type], bool], sample: object) -> list[Any]:
    """Return the objects of the wanted types. They are no older than `sample`, or not by much."""
    objects = gc.get_objects()
    found = _core.instances(objects, lambda kind: kind is type(sample) or is_wanted(kind))
    if gc.is_tracked(sample) and id(sample) not in map(id, found):
        # `gc.freeze` hides objects from the collector, though not from those that refer to them.
        objects += [sys.modules, *(frame.f_locals for frame, _ in traceback.walk_stack(None))]
        found = _reachable(objects)
    return _core.instances(found, is_wanted)


def _reachable(roots: list[Any]) -> list[Any]:
    seen = {id(each): each for each in roots}
    while roots:
        tracked = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*roots))}
        roots = [tracked[key] for key in tracked.keys() - seen.keys()]
        seen |= tracked
    return list(seen.values())
