"""The checks that the vocabulary's calls make before their operators see the arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core import BadTypeError, BadValueError
from .._dtensor import is_dtensor

REDUCTIONS = ("none", "mean", "sum")


def plain(subject: str, given: Tensor) -> Tensor:
    """Return a tensor that is no DTensor."""
    if not isinstance(given, Tensor) or is_dtensor(given):
        raise BadTypeError(f"{subject} is a {type(given).__name__}, expected a plain torch tensor")
    return given


def operands(call: str, given: dict[str, Tensor]) -> None:
    """Refuse what a custom operator would take without a word: meta tensors, and tangents."""
    for role, tensor in given.items():
        plain(f"{call}: {role}", tensor)
    device = next(iter(given.values())).device
    for role, tensor in given.items():
        if tensor.device != device:
            raise BadValueError(f"{call}: {role} is on device {tensor.device}, expected {device}")
        if torch.compiler.is_compiling():
            continue
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{call}: there is no forward-mode derivative, or jvp")


def reduction_number(call: str, reduction: str) -> int:
    """Return the core's number for it."""
    if reduction not in REDUCTIONS:
        raise BadValueError(f"{call}: reduction is {reduction!r}, expected 'none', 'mean' or 'sum'")
    return REDUCTIONS.index(reduction)


def number(subject: str, value: Any) -> float:
    """Return it as a float."""
    if not isinstance(value, int | float) and not hasattr(value, "__float__"):
        raise BadTypeError(f"{subject} is {value!r}, expected a number")
    if isinstance(value, Tensor) and value.requires_grad:
        raise BadTypeError(f"{subject} requires a gradient and would get none, expected a number")
    return float(value)


def refuse_second_derivative(call: str) -> None:
    """In a backward pass. `once_differentiable` would miss that it depends on the inputs."""
    if torch.is_grad_enabled():
        raise BadValueError(f"{call}: create_graph is set, and there is no second derivative")
