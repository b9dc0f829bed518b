"""The tied head's logits: their product, and how they and their gradient pass between ranks."""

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


class _Bands:
    """Tokens that lie a period apart have their logits aligned from the same column on.

    Each such band starts `shift` columns after the last, so that together they are one batch.
    They leave out some of the columns at either edge, and the tokens after the last full period.
    """

    def __init__(self, tokens: int, columns: int) -> None:
        self.shift = -columns % _PERIOD
        self.length = (columns - (_PERIOD - 1) * self.shift) // _PERIOD * _PERIOD
        self.edge = -((self.length - columns) // _PERIOD) * _PERIOD
        self.tokens = tokens // _PERIOD * _PERIOD

    def of_logits(self, logits: Tensor) -> Tensor:
        columns = logits.shape[1]
        shape = _PERIOD, self.tokens // _PERIOD, self.length
        return logits.as_strided(shape, (columns + self.shift, _PERIOD * columns, 1))

    def of_hidden(self, hidden: Tensor) -> Tensor:
        return hidden[: self.tokens].unflatten(0, (-1, _PERIOD)).transpose(0, 1)

    def of_rows(self, rows: Tensor) -> Tensor:
        return rows.unfold(0, self.length, self.shift)[:_PERIOD].mT


class _Banded(Function):
    """Contiguous logits of an odd width, through aligned products: the bands, and the rest."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, rows)
        logits = hidden.new_empty(*hidden.shape[:-1], len(rows))
        flat, out = hidden.flatten(0, -2), logits.flatten(0, -2)
        bands = _Bands(*out.shape)
        torch.bmm(bands.of_hidden(flat), bands.of_rows(rows).mT, out=bands.of_logits(out))
        for edge in slice(bands.edge), slice(-bands.edge, None):
            out[:, edge] = flat @ rows[edge].T
        out[bands.tokens :] = flat[bands.tokens :] @ rows.T
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, rows = ctx.saved_tensors
        flat, slopes = hidden.flatten(0, -2), incoming.contiguous().flatten(0, -2)
        bands = _Bands(*slopes.shape)
        edge = torch.arange(-bands.edge, bands.edge, device=rows.device) % len(rows)
        firsts = torch.arange(len(flat), device=rows.device)[:, None] % _PERIOD * bands.shift
        rest = slopes[:, edge].masked_fill_((edge >= firsts) & (edge - bands.length < firsts), 0)
        by_hidden = by_rows = None
        if ctx.needs_input_grad[0]:
            by_hidden = flat.new_empty(flat.shape)
            torch.add(
                torch.bmm(bands.of_logits(slopes), bands.of_rows(rows), torch.float32),
                bands.of_hidden(torch.mm(rest, rows[edge], torch.float32)),
                out=bands.of_hidden(by_hidden),
            )
            by_hidden[bands.tokens :] = slopes[bands.tokens :] @ rows
            by_hidden = by_hidden.view(hidden.shape)
        if ctx.needs_input_grad[1]:
            sums = rows.new_zeros(rows.shape, dtype=torch.float32)
            sums[edge] = torch.mm(rest.T, flat, torch.float32)
            for band, into in enumerate(bands.of_rows(sums)):
                part = slopes[band::_PERIOD].narrow(1, band * bands.shift, bands.length)
                torch.addmm(into, part.T, flat[band::_PERIOD], torch.float32, out=into)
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
