"""The embedding's three operations, as autograd sees them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from ... import _core
from ..._communicator import Communicator


class Lookup(Function):
    """Adopts a result that is already queued, so that autograd's own time is hidden behind it."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, ids: Tensor, queued: tuple[_core.VocabRows, Tensor]
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.shape, ctx.dtype = queued[0], table.shape, table.dtype
        ctx.scratch_bytes = ctx.rows.scratch_bytes(ids.numel())
        return queued[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        gradient = ids.new_empty(ctx.shape, dtype=ctx.dtype)
        scratch = ids.new_empty(ctx.scratch_bytes, dtype=torch.uint8)
        ctx.rows.gradient(ids, grad_out, gradient, scratch)
        return gradient, None, None


class SumGradient(Function):
    """Every rank uses the same tensor for its own columns, so its gradient is the ranks' sum."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        return hidden.view_as(hidden)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, partial: Tensor) -> tuple[Tensor, None]:
        total = partial.float().contiguous()
        # If that is no copy, the one product that follows made it, and it may be written.
        ctx.comm._core.all_reduce(total, "sum", None)
        return total.to(partial.dtype), None


class CrossEntropy(Function):
    """`options` are ignore_index, the reduction's number and the smoothing."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        rows: _core.VocabRows,
        options: tuple[int, int, float],
    ) -> Tensor:
        saved = logits.new_empty(rows.saved_floats(target.numel()), dtype=torch.float32)
        loss = saved.new_empty(() if options[1] else target.shape)
        rows.cross_entropy((logits, target, *options, saved), loss)
        ctx.save_for_backward(logits, target, saved)
        ctx.rows, ctx.options = rows, options
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None, None]:
        # once_differentiable would not notice that the gradient depends on the logits.
        if torch.is_grad_enabled():
            raise _core.BadValueError(
                "cross_entropy: create_graph is set, and there is no second derivative"
            )
        logits, target, saved = ctx.saved_tensors
        gradient = logits.new_empty(logits.shape)
        ctx.rows.logit_gradient((logits, target, *ctx.options, saved), grad_loss, gradient)
        return gradient, None, None, None
