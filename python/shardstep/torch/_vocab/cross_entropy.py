"""The cross entropy of sharded logits, as autograd and the compiler see it."""

from typing import Any

import torch
from torch import Tensor

from . import handles
from .arguments import refuse_second_derivative

_OPTIONS = "int handle, int ignore_index, int reduction, float label_smoothing"


def _inputs(logits: Tensor, target: Tensor, options: tuple[Any, ...], saved: Tensor) -> Any:
    return logits, target, *options, saved


def _results(target: Tensor, reduction: int, floats: int) -> tuple[Tensor, Tensor]:
    saved = target.new_zeros(floats, dtype=torch.float32)
    return saved.new_empty(() if reduction else target.shape), saved


@torch.library.custom_op(
    "shardstep::cross_entropy",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor target, {_OPTIONS}) -> (Tensor, Tensor)",
)
def cross_entropy(logits: Tensor, target: Tensor, key: int, *options: Any) -> tuple[Tensor, Tensor]:
    """Return the loss, and what its gradient needs."""
    handle = handles.find(key, logits.device, logits.shape[-1])
    loss, saved = _results(target, options[1], handle.saved_floats(target.numel()))
    handle.cross_entropy(_inputs(logits, target, options, saved), loss)
    return loss, saved


@torch.library.custom_op(
    "shardstep::cross_entropy_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor target, Tensor saved, Tensor grad_loss, {_OPTIONS}) -> Tensor",
)
def _gradient(
    logits: Tensor, target: Tensor, saved: Tensor, grad_loss: Tensor, key: int, *options: Any
) -> Tensor:
    gradient = logits.new_empty(logits.shape)
    handle = handles.find(key, logits.device, logits.shape[-1])
    handle.logit_gradient(_inputs(logits, target, options, saved), grad_loss, gradient)
    return gradient


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, *ctx.options = inputs
    ctx.handle = handles.owned(ctx.options[0])
    ctx.save_for_backward(logits, target, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("cross_entropy")
    return _gradient(*ctx.saved_tensors, grad_loss, *ctx.options), *[None] * 5


cross_entropy.register_autograd(_backward, setup_context=_keep)
# On one rank, what is saved is a summary and a loss for each token, and their weight.
cross_entropy.register_fake(
    lambda _, target, *options: _results(target, options[2], 6 * target.numel() + 1)
)
_gradient.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
