"""The head with its loss, as autograd and the compiler see it.

A mean or a sum has one incoming gradient, which only scales the results. So its forward pass
prepares the gradients while it has each block of logits, and the backward pass finishes them.
Otherwise the backward pass computes the logits again.

An eager call takes as much memory for that as its labelled tokens need. An operator's results have
shapes that its arguments alone decide, so it takes the most that any number of them could need.
A user's dispatch mode must not decide between the two, since activation checkpointing compares the
shapes of two passes, and the mode may cover only one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _core
from .._compat import needs_dispatcher
from .._dtensor import dtype_name
from . import handles
from .arguments import refuse_second_derivative

_INPUTS = "Tensor input, Tensor weight, Tensor target, Tensor? bias, int handle"
_OPTIONS = (
    "int reduction, int ignore_index, float label_smoothing, float? softcap, float z_loss, "
    "float temperature"
)
_DIFFERENTIABLE = 0, 1, 3  # The places of the input, the weight and the bias among the arguments.


def head(*arguments: Any) -> Sequence[Tensor]:
    """Return the loss and the entropy first. The arguments are those of the operator."""
    call: Any = _head if needs_dispatcher(*arguments[:4]) else _EagerHead.apply
    results: Sequence[Tensor] = call(*arguments)
    return results


def _bytes(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def _context(options: Sequence[Any], saved: Tensor, rows: int | None) -> Any:
    tf32 = saved.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (*options, tf32), saved, rows, lambda size: _bytes(saved, size)


def _only(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [each if want else None for each, want in zip(tensors, wanted, strict=True)]


def _results(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return room for the loss, the entropy, and what the core saves for the backward pass."""
    input, _, target, _, _, with_entropy, _, reduction = arguments[:8]
    words = _core.HEAD_SAVED_TOTALS + _core.HEAD_SAVED_PER_TOKEN * target.numel()
    return (
        input.new_empty(() if reduction else target.shape, dtype=torch.float32),
        input.new_empty(target.shape if with_entropy else 0, dtype=torch.float32),
        input.new_empty(words, dtype=torch.int32),
    )


def _forward(
    arguments: Sequence[Any], results: Sequence[Tensor], memory: Callable[[int, int], Tensor]
) -> int:
    """Return the number of tokens that were computed."""
    inputs, (key, with_entropy, prepares, *options) = arguments[:4], arguments[4:]
    loss, entropy, saved = results[:3]
    handle = handles.find(key, saved.device, len(inputs[1]))
    written = loss, entropy if with_entropy else None
    return _core.head_forward(
        handle, _context(options, saved, None), inputs, written, memory, prepares
    )


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    input, weight, target, bias, ctx.key, ctx.with_entropy, prepares, *ctx.options = inputs
    _, entropy, saved, *prepared = output
    ctx.handle, ctx.rows = handles.owned(ctx.key), None
    ctx.kinds = [each is not None and (each.shape, each.dtype) for each in (input, weight, bias)]
    if not ctx.with_entropy:
        ctx.mark_non_differentiable(entropy)
    ctx.set_materialize_grads(False)
    # Under `vmap`, the caller cannot see which tensors want a gradient.
    lacks = (ctx.needs_input_grad[at] and not prepares[i] for i, at in enumerate(_DIFFERENTIABLE))
    ctx.is_prepared = any(prepares) and not any(lacks)
    kept = _only(prepared, prepares) if ctx.is_prepared else (input, weight, target, bias)
    ctx.save_for_backward(saved, *kept)


def _weight_goes_first(ctx: Any, prepared: Sequence[Tensor | None]) -> bool:
    """The second gradient can take the room of what was prepared for the first."""
    of_input, of_weight = (0 if each is None else each.nbytes for each in prepared[:2])
    input, weight = (shape.numel() * dtype.itemsize for shape, dtype in ctx.kinds[:2])
    return bool(min(input, of_weight) > min(weight, of_input))


def _backward(
    ctx: Any, grad_loss: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("linear_cross_entropy")
    saved, *kept = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[index] for index in _DIFFERENTIABLE]
    dispatch = needs_dispatcher(saved, grad_loss, grad_entropy, *kept)
    last = saved, ctx.rows, *ctx.options
    if ctx.is_prepared:
        # So what was prepared is freed as soon as it is finished, unless the graph is retained.
        if not torch.compiler.is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()
        finish, input_dtype = _finish_operator if dispatch else _finish, ctx.kinds[0][1]
        found: list[Tensor | None] = [None] * 3
        for part in (1, 0, 2) if not dispatch and _weight_goes_first(ctx, kept) else range(3):
            prepared, kept[part] = kept[part], None
            if wanted[part] and grad_loss is not None:
                found[part] = finish(
                    prepared, *ctx.kinds[part], part, input_dtype, grad_loss, *last
                )
    else:
        incoming = grad_loss, grad_entropy if ctx.with_entropy else None
        recompute = _recompute_operator if dispatch else _recompute
        found = _only(recompute(*kept, ctx.key, wanted, *incoming, *last), wanted)
    return found[0], found[1], None, found[2], *[None] * (3 + len(ctx.options))


class _EagerHead(torch.autograd.Function):
    """A call through the dispatcher would take longer than a small head's products."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results, prepared = _results(arguments), dict[int, Tensor]()
        rows = _forward(
            arguments,
            results,
            lambda part, size: prepared.setdefault(part, _bytes(results[0], size)),
        )
        _keep(ctx, arguments, (*results, *map(prepared.get, range(3))))
        ctx.rows = rows
        return results[:2]

    backward = staticmethod(_backward)


def _most_results(*arguments: Any) -> tuple[Tensor, ...]:
    given = zip(_DIFFERENTIABLE, arguments[6], strict=True)
    sizes = [4 * arguments[index].numel() if prepares else 0 for index, prepares in given]
    return *_results(arguments), *(_bytes(arguments[0], size) for size in sizes)


@torch.library.custom_op(
    "shardstep::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_INPUTS}, bool with_entropy, bool[] prepares, {_OPTIONS}) "
    f"-> ({', '.join(['Tensor'] * 6)})",
)
def _head(*arguments: Any) -> tuple[Tensor, ...]:
    results = _most_results(*arguments)
    _forward(arguments, results, lambda part, _: results[3 + part])
    return results


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a gradient that is not wanted has no elements."""
    return tuple(
        arguments[index].new_empty(arguments[index].shape) if want else arguments[0].new_empty(0)
        for index, want in zip(_DIFFERENTIABLE, arguments[5], strict=True)
    )


def _recompute(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (key, wanted, grad_loss, grad_entropy, saved, rows, *options) = (
        arguments[:4],
        arguments[4:],
    )
    handle, gradients = handles.find(key, saved.device, len(inputs[1])), _gradients(*arguments)
    context = _context(options, saved, rows)
    _core.head_backward(
        handle, context, inputs, (grad_loss, grad_entropy), _only(gradients, wanted)
    )
    return gradients


def _gradient(prepared: Tensor, shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return prepared.new_empty(shape, dtype=dtype)


def _finish(*arguments: Any) -> Tensor:
    prepared, _, _, part, input_dtype, grad_loss, saved, rows, *options = arguments
    context, gradient = _context(options, saved, rows), _gradient(*arguments)
    _core.finish_head_gradient(
        context, part, prepared, dtype_name(input_dtype), grad_loss, gradient
    )
    return gradient


_LAST = f"Tensor saved, SymInt? rows, {_OPTIONS}"
_recompute_operator = torch.library.custom_op(
    "shardstep::linear_cross_entropy_backward",
    _recompute,
    mutates_args=(),
    schema=f"({_INPUTS}, bool[] wanted, Tensor? grad_loss, Tensor? grad_entropy, {_LAST}) "
    "-> (Tensor, Tensor, Tensor)",
)
_finish_operator = torch.library.custom_op(
    "shardstep::linear_cross_entropy_scale",
    _finish,
    mutates_args=(),
    schema="(Tensor prepared, SymInt[] shape, ScalarType dtype, int part, ScalarType input_dtype, "
    f"Tensor grad_loss, {_LAST}) -> Tensor",
)
_head.register_autograd(_backward, setup_context=_keep)
_head.register_fake(_most_results)
_recompute_operator.register_fake(_gradients)
_finish_operator.register_fake(_gradient)
