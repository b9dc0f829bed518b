"""The tied head's logits: their product, and how they and their gradient pass between ranks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from ..._communicator import Communicator
from .head import autocast_dtype

# Elements to which cuBLAS wants the rows of a 16-bit matrix aligned, or it is four times slower.
_PERIOD = 8
# With fewer tokens or columns, several products cost more than a slow one.
_LEAST = 1024


def product(hidden: Tensor, rows: Tensor) -> Tensor:
    """Return `F.linear(hidden, rows)`, in the dtype that autocast or else `hidden` has."""
    dtype = autocast_dtype(hidden)
    hidden, rows = hidden.to(dtype), rows.to(dtype)
    # The compiler pads such products by itself.
    ragged = not torch.compiler.is_compiling() and len(rows) % _PERIOD and dtype.itemsize == 2
    if ragged and rows.is_cuda and min(hidden.shape[:-1].numel(), len(rows)) >= _LEAST:
        logits: Tensor = _Banded.apply(hidden, rows)  # type: ignore[no-untyped-call]
        return logits
    return F.linear(hidden, rows)


def _bands(columns: int) -> Iterator[tuple[slice, slice]]:
    """Rows that lie a period apart are aligned from the same column on. Yield both."""
    length = columns // _PERIOD * _PERIOD - _PERIOD
    for row in range(_PERIOD):
        first = -row * columns % _PERIOD
        yield slice(row, None, _PERIOD), slice(first, first + length)


class _Banded(Function):
    """Contiguous logits of an odd width, through aligned products: the bands, and their edges."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, rows)
        logits = hidden.new_empty(*hidden.shape[:-1], len(rows))
        flat, out = hidden.flatten(0, -2), logits.flatten(0, -2)
        for tokens, columns in _bands(len(rows)):
            torch.mm(flat[tokens], rows[columns].T, out=out[tokens, columns])
        for edge in slice(_PERIOD), slice(-2 * _PERIOD, None):
            out[:, edge] = flat @ rows[edge].T
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, rows = ctx.saved_tensors
        flat, slopes = hidden.flatten(0, -2), incoming.contiguous().flatten(0, -2)
        bands = list(_bands(len(rows)))
        edge = torch.arange(-2 * _PERIOD, _PERIOD, device=rows.device) % len(rows)
        rest = slopes[:, edge]
        for tokens, columns in bands:
            rest[tokens, : columns.stop - len(rows) + 2 * _PERIOD] = 0
            rest[tokens, 2 * _PERIOD + columns.start :] = 0

        def add(sums: Tensor, left: Tensor, right: Tensor) -> None:
            torch.addmm(sums, left, right, torch.float32, out=sums)

        by_hidden = by_rows = None
        if ctx.needs_input_grad[0]:
            sums = torch.mm(rest, rows[edge], torch.float32)
            for tokens, columns in bands:
                add(sums[tokens], slopes[tokens, columns], rows[columns])
            by_hidden = sums.to(hidden.dtype).view(hidden.shape)
        if ctx.needs_input_grad[1]:
            sums = rows.new_zeros(rows.shape, dtype=torch.float32)
            sums[edge] = torch.mm(rest.T, flat, torch.float32)
            for tokens, columns in bands:
                add(sums[columns], slopes[tokens, columns].T, flat[tokens])
            by_rows = sums.to(rows.dtype)
        return by_hidden, by_rows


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


class GatherColumns(Function):
    """Every rank makes the same use of all the columns, so each has its own ones' gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, comm: Communicator, size: int) -> Tensor:
        each = -(-size // comm.world_size)
        ctx.columns = slice(comm.rank * each, (comm.rank + 1) * each)
        parts = own.new_empty(comm.world_size, *own.shape[:-1], each)
        comm._core.all_gather(F.pad(own, (0, each - own.shape[-1])).contiguous(), parts, None)
        return torch.cat(
            [part[..., : max(size - rank * each, 0)] for rank, part in enumerate(parts)], -1
        )

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return incoming[..., ctx.columns], None, None
