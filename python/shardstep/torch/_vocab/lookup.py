"""The lookup, as autograd and the compiler see it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from ... import _core
from . import handles


def rows_of(handle: _core.VocabRows, table: Tensor, ids: Tensor) -> Tensor:
    """Queue the lookup, unseen by autograd."""
    out = table.new_empty((*ids.shape, table.shape[1]))
    handle.forward(table, ids, out, None)
    return out


def _gradient(handle: _core.VocabRows, ids: Tensor, grad_out: Tensor, rows: int) -> Tensor:
    gradient = grad_out.new_empty(rows, grad_out.shape[-1])
    scratch = ids.new_empty(handle.scratch_bytes(ids.numel()), dtype=torch.uint8)
    handle.gradient(ids, grad_out, gradient, scratch)
    return gradient


class Lookup(Function):
    """Adopts a result that is already queued, so that autograd's own time is hidden behind it.

    The operator below would add a fifth to a large lookup's time, so only compiled code uses that.
    """

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, ids: Tensor, queued: tuple[_core.VocabRows, Tensor]
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.handle, ctx.rows = queued[0], len(table)
        return queued[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        return _gradient(ctx.handle, ctx.saved_tensors[0], grad_out, ctx.rows), None, None


@torch.library.custom_op("shardstep::lookup", mutates_args=())
def lookup(table: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
    """Return rows of a whole table."""
    rows, width = table.shape
    return rows_of(handles.shared(table.device, rows, width, padding_idx), table, ids)


@torch.library.custom_op("shardstep::lookup_backward", mutates_args=())
def _lookup_backward(ids: Tensor, grad_out: Tensor, rows: int, padding_idx: int | None) -> Tensor:
    handle = handles.shared(grad_out.device, rows, grad_out.shape[-1], padding_idx)
    return _gradient(handle, ids, grad_out, rows)


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, int | None], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.arguments = inputs[0].shape[0], inputs[2]


@once_differentiable
def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
    return _lookup_backward(ctx.saved_tensors[0], grad_out, *ctx.arguments), None, None


lookup.register_autograd(_backward, setup_context=_keep)
lookup.register_fake(lambda table, ids, _: table.new_empty((*ids.shape, table.shape[1])))
_lookup_backward.register_fake(lambda _, grad, rows, __: grad.new_empty(rows, grad.shape[-1]))
