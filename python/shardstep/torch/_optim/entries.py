"""A parameter's entry in a torch optimizer's `state`."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from ..._core import BadTypeError
from ..._state.record import Interval
from ..._state.slots import SLOTS, STEP, Slot
from ..._types import Offload
from .._compat import local
from .._dtensor import dtype_name, part_of

State: TypeAlias = dict[torch.Tensor, Any]


def is_trained(param: torch.Tensor, state: State) -> bool:
    if isinstance(param, torch.nn.Parameter) or param.requires_grad:
        return param.requires_grad and not isinstance(param, torch.nn.UninitializedParameter)
    # A plain tensor, such as a float32 copy of a weight, may be handed gradients without autograd.
    return param.grad is not None or bool(state.get(param))


def is_plain(param: torch.Tensor) -> bool:
    """Whether it is trained only once it has been handed a gradient, or has state."""
    free = not (param.requires_grad or isinstance(param, torch.nn.Parameter))
    return free and param.is_floating_point()


def enlist(param: torch.Tensor, state: State) -> None:
    """Make a plain tensor count as trained."""
    state[param].update(new_state(param, {STEP: SLOTS[STEP]}, local(param).device))


def is_blank(entry: Mapping[str, Any]) -> bool:
    """Whether torch would have made no state yet, and would let the parameter be replaced."""
    values = (local(it) for key, it in entry.items() if key in SLOTS and not SLOTS[key].completes)
    return not any(torch.as_tensor(it).any() for it in values if not getattr(it, "is_meta", False))


def tensors_of(name: str, entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return our own part of an entry, as this rank's plain tensors."""
    found = {}
    for key in entry.keys() & SLOTS.keys():
        if isinstance(value := entry[key], torch.Tensor):
            plain = key != STEP or (value.dtype == torch.float64 and not value.ndim)
            found[key] = local(value) if plain else value.double().squeeze()
        elif key == STEP and isinstance(value, int | float):  # As torch's optimizers once had it.
            found[key] = torch.tensor(value, dtype=torch.float64)
        else:
            raise BadTypeError(
                f"{key} of {json.dumps(name)} is a {type(entry[key]).__name__}, expected a torch "
                "tensor; delete the entry to start it afresh"
            )
    return found


def slots_in(entry: Mapping[str, torch.Tensor]) -> dict[str, Slot]:
    """Describe the tensors of an entry as they are."""
    found = {}
    for key, value in entry.items():
        axes = tuple(value.shape) if SLOTS[key].extent == "lines" else SLOTS[key].axes
        found[key] = SLOTS[key]._replace(dtype=dtype_name(value.dtype), axes=axes)
    return found


def element_shape(param: torch.Tensor, interval: Interval | None = None) -> tuple[int, ...]:
    """Return the shape of a parameter's state for each element. That of a part is flat."""
    if part_of("", param):
        return (local(param).numel(),)
    return tuple(local(param).shape) if interval is None else (interval[1] - interval[0],)


def home_of(param: torch.Tensor, offload: Offload) -> torch.device:
    """Return where its state lies. A parameter on the meta device has none yet."""
    device = local(param).device
    return torch.device("cpu") if offload and device.type != "meta" else device


@torch.inference_mode(False)
def new_state(
    param: torch.Tensor,
    slots: Mapping[str, Slot],
    home: torch.device,
    interval: Interval | None = None,
    *,
    to_load: bool = False,
) -> dict[str, torch.Tensor]:
    """Allocate state that no core holds yet, with its first values unless it is `to_load` into."""
    own, shape, made = local(param), element_shape(param, interval), {}
    for key, slot in slots.items():
        device = "cpu" if own.is_meta and (to_load or key == STEP) else home
        made[key] = torch.zeros(slot.shape(shape), dtype=getattr(torch, slot.dtype), device=device)
        if slot.starts_as_weight and not to_load:
            made[key].view(own.shape).copy_(own.detach())
    return made
