"""The entries of a state dict, as torch's optimizers want them."""

from collections.abc import Callable
from typing import Any

import torch

from ..._rules import ELEMENT_KEYS, STATE_KEYS, STEP, VARIANCE, tail_of
from .._compat import local, spec_of
from .._dtensor import like
from .following import Followers, follow_beside
from .lazy_zeros import LazyZeros
from .members import Interval
from .remainder import gatherable
from .zero_part import zero_part


def portable(
    entry: dict[str, Any], param: torch.Tensor, interval: Interval | None, followers: Followers
) -> dict[str, Any]:
    """Return a parameter's state. All of it goes on showing the live state."""
    result = dict(entry)
    for key in filter(result.__contains__, STATE_KEYS):
        value = result[key]
        if isinstance(value, LazyZeros):
            continue
        if key != STEP and value.numel() == 0:
            value = value.clone()  # torch.save refuses its address, which is the next tensor's.
        if key == STEP:
            result[key] = followers.add(value, _count_tensor)
        elif key == VARIANCE:
            result[key] = value.detach()
        elif spec_of(param):
            result[key] = gatherable(like(param, local(value).detach(), tail_of(key)))
        elif interval is not None:
            result[key] = zero_part(value.detach(), param.shape + tail_of(key), interval)
        elif STEP in entry and value.shape == param.shape and value.stride() != param.stride():
            result[key] = followers.add(entry[STEP], _laid_out_as(param, value))
        else:
            result[key] = value.detach()
    if STEP in entry and (moments := [key for key in ELEMENT_KEYS if key in entry]):
        follow_beside(result[STEP], result[moments[0]])
    if interval is not None:
        result["interval"] = interval
    return result


def _count_tensor(count: float) -> torch.Tensor:
    return torch.tensor(count, dtype=torch.float64, device="cpu")


def _laid_out_as(param: torch.Tensor, value: torch.Tensor) -> Callable[[float], torch.Tensor]:
    """torch's fused AdamW takes the state to be laid out as the weight is."""
    return lambda _: torch.empty_like(param, dtype=value.dtype).copy_(value)
