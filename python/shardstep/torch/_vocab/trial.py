"""Compares a model's own loss with the fused one on a few tokens, and leaves no trace on it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import Error
from .deferred import refuse


def compare_losses(model: nn.Module, head: nn.Module, fused: Callable[..., Any]) -> None:
    """Refuse if they differ. A model that cannot run here and now is not tried."""
    weight = next(head.parameters(), None)
    if weight is None or weight.is_meta:
        return
    ids = torch.arange(1, 9, device=weight.device)[None]

    def loss_of(forward: Callable[..., Any]) -> Tensor:
        devices = [ids.device] if ids.is_cuda else []
        with _restored(model), torch.no_grad(), torch.random.fork_rng(devices):
            model.eval()
            loss: Tensor = forward(input_ids=ids, labels=ids.flip(1))[0]
        return loss.float()

    try:
        own = loss_of(model.forward)
    except Exception:  # It needs other inputs, or another device.
        return
    try:
        ours = loss_of(fused)
    except Error:
        raise
    except (TypeError, AttributeError, RuntimeError) as error:
        refuse(f"the model does something else with its logits ({error})")
    # The model rounds its logits to the weight's dtype, and we do not.
    slack = max(8 * torch.finfo(weight.dtype).eps, 1e-2)
    if not torch.allclose(ours, own, rtol=slack, atol=slack, equal_nan=True):
        refuse(f"the model's loss on a few tokens is {own.mean():.6g}, and ours {ours.mean():.6g}")


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Some models adapt to a short input for good: they set attributes, or replace their layers."""
    tables = [vars(each) for each in (*model.modules(), model.config)]
    tables += [each for table in tables for each in table.values() if isinstance(each, dict)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, items in zip(tables, before, strict=True):
            table.clear()
            table.update(items)
