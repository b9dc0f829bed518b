"""The head with its loss, as autograd and the compiler see it.

A mean or a sum has one incoming gradient, which only scales the results. So its forward pass also
sums the gradients, in float32, while it has each block of logits. Otherwise the backward pass
computes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _core
from . import handles
from .arguments import refuse_second_derivative

_INPUTS = "Tensor input, Tensor weight, Tensor target, Tensor? bias, int handle"
_OPTIONS = (
    "int reduction, int ignore_index, float label_smoothing, float? softcap, float z_loss, "
    "float temperature"
)
# The input, the weight and the bias, or something for each of them.
Three = Sequence[Tensor | None]


def _empty(like: Three, wanted: Sequence[bool], dtype: torch.dtype | None = None) -> list[Tensor]:
    """An operator cannot return None, so one that is not wanted has no elements."""
    assert like[0] is not None
    return [
        each.new_empty(each.shape, dtype=dtype)
        if each is not None and want
        else like[0].new_empty(0)
        for each, want in zip(like, wanted, strict=True)
    ]


def _only(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [each if want else None for each, want in zip(tensors, wanted, strict=True)]


def _call(inputs: Sequence[Any], options: Sequence[Any], saved: Tensor, divisor: Tensor) -> Any:
    tf32 = saved.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return inputs, (*options, tf32), saved, divisor, lambda n: saved.new_empty(n, dtype=torch.uint8)


def _results(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, _: int, *rest: Any
) -> tuple[Tensor, ...]:
    with_entropy, with_sums, reduction = rest[:3]
    shapes = (
        () if reduction else target.shape,
        target.shape if with_entropy else (0,),
        (target.numel(), _core.HEAD_SAVED_PER_TOKEN),
        (),
    )
    floats = [input.new_empty(shape, dtype=torch.float32) for shape in shapes]
    return *floats, *_empty((input, weight, bias), with_sums, torch.float32)


@torch.library.custom_op(
    "shardstep::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_INPUTS}, bool with_entropy, bool[] with_sums, {_OPTIONS}) "
    f"-> ({', '.join(['Tensor'] * 7)})",
)
def head(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the loss, the entropy, two tensors for the backward pass, and the three sums."""
    inputs, (key, with_entropy, with_sums, *options) = arguments[:4], arguments[4:]
    loss, entropy, saved, divisor, *sums = results = _results(*arguments)
    _core.head_forward(
        handles.find(key, saved.device, len(inputs[1])),
        _call(inputs, options, saved, divisor),
        (loss, entropy if with_entropy else None),
        _only(sums, with_sums),
    )
    return results


def _gradients(
    input: Tensor, weight: Tensor, _: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    return tuple(_empty((input, weight, bias), rest[5]))


@torch.library.custom_op(
    "shardstep::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor saved, Tensor divisor, Tensor? grad_loss, Tensor? grad_entropy, "
    f"bool[] wanted, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def _recomputed(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (key, saved, divisor, *incoming, wanted) = arguments[:4], arguments[4:10]
    gradients = _gradients(*arguments)
    _core.head_backward(
        handles.find(key, saved.device, len(inputs[1])),
        _call(inputs, arguments[10:], saved, divisor),
        incoming,
        _only(gradients, wanted),
    )
    return gradients


@torch.library.custom_op(
    "shardstep::linear_cross_entropy_scale",
    mutates_args=(),
    schema=f"(Tensor sums, ScalarType dtype, Tensor divisor, Tensor grad_loss, {_OPTIONS}) "
    "-> Tensor",
)
def _scaled(
    sums: Tensor, dtype: torch.dtype, divisor: Tensor, grad_loss: Tensor, *options: Any
) -> Tensor:
    gradient = sums.new_empty(sums.shape, dtype=dtype)
    _core.scale_head_sums((*options, False), divisor, grad_loss, sums, gradient)
    return gradient


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, weight, target, bias, ctx.key, ctx.with_entropy, ctx.with_sums, *ctx.options = inputs
    _, _, saved, divisor, *sums = output
    ctx.handle = handles.owned(ctx.key)
    ctx.dtypes = [None if each is None else each.dtype for each in (input, weight, bias)]
    ctx.mark_non_differentiable(*output[2 if ctx.with_entropy else 1 :])
    ctx.set_materialize_grads(False)
    if any(ctx.with_sums):
        ctx.save_for_backward(divisor, *_only(sums, ctx.with_sums))
    else:
        ctx.save_for_backward(divisor, input, weight, target, bias, saved)


def _backward(
    ctx: Any, grad_loss: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("linear_cross_entropy")
    divisor, *kept = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[index] for index in (0, 1, 3)]
    if any(ctx.with_sums):
        # So each sum is freed as soon as it is rounded, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        found: list[Tensor | None] = [None] * 3
        for index, dtype in enumerate(ctx.dtypes):
            sums, kept[index] = kept[index], None
            if wanted[index] and grad_loss is not None:
                found[index] = _scaled(sums, dtype, divisor, grad_loss, *ctx.options)
    else:
        *inputs, saved = kept
        incoming = grad_loss, grad_entropy if ctx.with_entropy else None
        gradients = _recomputed(*inputs, ctx.key, saved, divisor, *incoming, wanted, *ctx.options)
        found = _only(gradients, wanted)
    return found[0], found[1], None, found[2], *[None] * (3 + len(ctx.options))


head.register_autograd(_backward, setup_context=_keep)
head.register_fake(_results)
_recomputed.register_fake(_gradients)
_scaled.register_fake(lambda sums, dtype, *_: sums.new_empty(sums.shape, dtype=dtype))
