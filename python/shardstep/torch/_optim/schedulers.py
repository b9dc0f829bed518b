"""Keeps learning-rate schedulers right, which know groups by position and write rates in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..._core import BadValueError
from .._surroundings import instances_of
from .memory import is_capturing

Groups = Sequence[dict[str, Any]]


def separate_rates(groups: Groups) -> None:
    """Give each group a tensor of its own, where a scheduler would change a shared one for each."""
    rates = [group["lr"] for group in groups if isinstance(group.get("lr"), torch.Tensor)]
    if len(set(map(id, rates))) < len(rates) and _schedulers_of(groups):
        seen = set[int]()
        for group in (group for group in groups if isinstance(group.get("lr"), torch.Tensor)):
            if id(group["lr"]) in seen:
                group["lr"] = group["lr"].clone()
            seen.add(id(group["lr"]))


def follow_loaded_groups(groups: Groups) -> None:
    """A scheduler's loaded state may list other groups than these, or these in another order."""
    if len(groups) > 1 and all("initial_lr" in group for group in groups):
        own = [group["initial_lr"] for group in groups]
        for scheduler in _schedulers_of(groups):
            loaded, wanted = (
                list(map(float, it)) for it in (vars(scheduler).get("base_lrs", own), own)
            )
            if len(loaded) != len(wanted) or (
                loaded != wanted and sorted(loaded) == sorted(wanted)
            ):
                scheduler.base_lrs = list(own)


def refuse_captured_schedule(groups: Groups, weights: Sequence[torch.Tensor]) -> None:
    """A CUDA graph fixes a rate that does not lie on the GPU."""
    if any(is_capturing(weight.device) for weight in weights[:1]):
        for index, group in enumerate(groups):
            if "initial_lr" in group and not getattr(group["lr"], "is_cuda", False):
                raise BadValueError(
                    f"step: group {index} has a scheduler, which cannot change its lr in a CUDA "
                    "graph; make lr a tensor on the GPU"
                )


def _schedulers_of(groups: Groups) -> list[LRScheduler]:
    params = (param for group in groups for param in group["params"])
    found = instances_of(LRScheduler, next(params, None))
    owners = (getattr(vars(each).get("optimizer"), "param_groups", None) for each in found)
    return [each for each, listed in zip(found, owners, strict=True) if listed is groups]
