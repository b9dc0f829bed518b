"""Compares a model's own loss with the fused one on a few tokens, and leaves no trace on it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import Error
from .._compat import TorchDispatchMode, local, own_buffers, written_by
from .._model import is_dense
from .deferred import refuse

# Buffers of up to so many elements are copied for the trial. Kernels such as batch norm's write
# theirs without declaring it.
_MOST_COPIED = 1 << 20


class _Writes(Exception):
    """The model was about to change one of its own tensors."""


class _ReadOnly(TorchDispatchMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {_address(each) for each in tensors} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._storages.intersection(map(_address, written_by(func, args, kwargs or {}))):
            raise _Writes
        return func(*args, **(kwargs or {}))


def compare_losses(model: nn.Module, head: nn.Module, fused: Callable[..., Any]) -> None:
    """Refuse if they differ. A model that cannot run here, or not unchanged, is not tried."""
    weight = next(head.parameters(), None)
    if weight is None or weight.is_meta or any(map(nn.parameter.is_lazy, model.parameters())):
        return
    ids = torch.arange(1, 9, device=weight.device)[None]

    def loss_of(forward: Callable[..., Any]) -> Tensor:
        with (
            torch.no_grad(),
            torch.random.fork_rng([ids.device] if ids.is_cuda else []),
            torch.compiler.set_stance("force_eager"),
            _restored(model),
        ):
            for module in model.modules():
                module.training = False  # `eval` may do more, such as merge a LoRA.
            loss: Tensor = forward(input_ids=ids, labels=ids.flip(1))[0]
        return loss.float()

    try:
        own = loss_of(model.forward)
    except Exception:  # It needs other inputs or another device, or it writes its weights.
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
    """Models adapt to their input for good: they set attributes, replace layers, write tensors."""
    tables: list[Any] = [vars(each) for each in (*model.modules(), model.config)]
    tables += [v for table in tables for v in table.values() if isinstance(v, dict | list | set)]
    before = [dict(table) if isinstance(table, dict) else list(table) for table in tables]
    items = (each.values() if isinstance(each, dict) else each for each in before)
    tensors = [v for each in items for v in each if isinstance(v, Tensor) and is_dense(v)]
    memory = [each.data for each in tensors]
    try:
        for module in model.modules():
            for name, buffer in own_buffers(module).items():
                if buffer is not None and is_dense(buffer) and buffer.numel() <= _MOST_COPIED:
                    setattr(module, name, buffer.clone())
        with _ReadOnly(tensors):
            yield
    finally:
        for table, held in zip(tables, before, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(held)
        for tensor, data in zip(tensors, memory, strict=True):
            if _address(tensor) != _address(data):
                tensor.data = data


def _address(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr() if is_dense(tensor) else 0
