"""What `print` shows of a torch optimizer."""

import math
import textwrap
from collections.abc import Iterator

import torch

from ..._core import size_text
from ..._rules import LAYOUT_OPTIONS
from ..._state import migrate
from .._communicator import device_of
from .._compat import local
from .._names import names_of
from .early_state import trained_slots
from .entries import element_shape
from .groups import GroupedOptimizer
from .members import params_of


def lines_of(optimizer: GroupedOptimizer) -> Iterator[str]:
    yield f"{type(optimizer).__name__}(max_grad_norm={optimizer.max_grad_norm})"
    for index, names in enumerate(names_of(optimizer.param_groups)):
        group = optimizer.param_groups[index]
        layout = filter(group.get, LAYOUT_OPTIONS)
        keys = ["lr", "weight_decay", *layout, *filter(group.__contains__, migrate.LATER_OPTIONS)]
        shown = ", ".join(f"{key}={group[key]!r}" for key in keys)
        shaped = (param for param in group["params"] if not torch.nn.parameter.is_lazy(param))
        algorithm = group.get("algorithm", optimizer._algorithms[0])
        yield f"  group {index}: {algorithm}({shown}), {sum(map(torch.numel, shaped)):,} elements"
        listing = ", ".join(
            (name if name.isprintable() else repr(name)) + " (frozen)" * _is_frozen(param)
            for name, param in zip(names, group["params"], strict=True)
        )
        wrapped = textwrap.wrap(listing, 96, break_long_words=False, break_on_hyphens=False)
        yield from ("    " + line for line in wrapped)
    if optimizer._sync.offload:
        yield f"  {sides_of(optimizer)}"


def sides_of(optimizer: GroupedOptimizer) -> str:
    """This rank's bytes for the trained parameters, without an accumulation window."""
    sync, rules, weights, state = optimizer._sync, optimizer._rules(), 0, 0
    for param, slots in trained_slots(rules, optimizer._state):
        shape = element_shape(param, sync.intervals.get(param))
        weights += local(param).nbytes
        for slot in slots.values():
            state += math.prod(slot.shape(shape)) * getattr(torch, slot.dtype).itemsize
    total = 2 * weights + state
    if device_of(params_of(rules).values()).type == "cpu":
        on_host = total
    else:
        on_host = (state if sync.offload else 0) + (weights if sync.offload == "all" else 0)
    return (
        f"offload={sync.offload!r}: {size_text(total - on_host)} on the GPU, "
        f"{size_text(on_host)} on the host"
    )


def _is_frozen(param: torch.Tensor) -> bool:
    return isinstance(param, torch.nn.Parameter) and not param.requires_grad
