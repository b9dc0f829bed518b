"""Stand-ins that pass through a model's own code in place of its head's input and its logits.

They note each operation that `linear_cross_entropy` can express, and refuse every other. So the
loss that comes of them is the model's own, however that shifts its labels or divides its sum.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._core import BadValueError
from .._compat import register_container
from .._dtensor import is_dtensor
from .head import autocast_dtype, linear_cross_entropy


def refuse(reason: str) -> NoReturn:
    """Raise, since the model's loss is not one that the fused head computes."""
    raise BadValueError(
        f"fuse_head: {reason}, expected the cross entropy of a linear head's logits, scaled or "
        "capped. Train it without fuse_head, or call linear_cross_entropy yourself"
    )


class _StandIn:
    """Stands for a tensor, and answers for its shape, dtype and device."""

    role = ""

    def like(self) -> Tensor:
        """Return a tensor of that kind, with no memory of its own."""
        raise NotImplementedError

    def _refuse(self, operation: str) -> NoReturn:
        refuse(f"the model applies {operation} to {self.role}")

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size", "ndim", "dim", "dtype", "device", "is_cuda"):
            return getattr(self.like(), name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse(f"`{name}`")

    def _unknown(self, *_: object) -> NoReturn:
        self._refuse("an operator other than a scale or a bias")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __matmul__ = _unknown
    __rtruediv__ = __lt__ = __gt__ = __le__ = __ge__ = __setitem__ = _unknown

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), dict(kwargs or {})
        first = args[0] if args else options.pop("input", None)
        if isinstance(first, cls) and name in vars(cls):
            return getattr(first, name)(*args[1:], **options)
        hint = ", as LoRA on the head does" if name in ("linear", "dropout") else ""
        refuse(f"the model applies `{name}` to {cls.role}{hint}")


class HeadInput(_StandIn):
    """With `copies`, the head's parameters are only whole during its call."""

    role = "its head's input"

    def __init__(self, hidden: Tensor, copies: bool) -> None:
        self.hidden, self.copies = hidden, copies

    def like(self) -> Tensor:
        return self.hidden

    def to(self, *args: Any, **kwargs: Any) -> "HeadInput":
        return HeadInput(self.hidden.to(*args, **kwargs), self.copies)

    def float(self) -> "HeadInput":
        return self.to(torch.float32)

    def contiguous(self) -> "HeadInput":
        return self

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> "Logits":
        if is_dtensor(weight):
            refuse("the head's weight is a DTensor within its own call, as in tensor parallelism")
        hidden = self.hidden.to(autocast_dtype(self.hidden))
        if weight.dtype != torch.float32:
            weight = weight.to(autocast_dtype(weight))
        if self.copies:
            hidden, weight = hidden.clone(), weight.clone()
            bias = None if bias is None else bias.clone()
        return Logits(hidden, weight, bias, hidden.dtype)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Logits(_StandIn):
    """`inner * F.linear(hidden, weight, bias)`, or `outer` times the tanh of that."""

    role = "its logits"

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    seen_as: torch.dtype
    inner: float = 1.0
    outer: float | None = None

    def like(self) -> Tensor:
        shape = *self.hidden.shape[:-1], self.weight.shape[0]
        return self.hidden.new_empty((), dtype=self.seen_as).expand(shape)

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        moved = self.hidden.new_empty(0, dtype=self.seen_as).to(*args, **kwargs)
        if not moved.is_floating_point() or moved.device != self.hidden.device:
            self._refuse(f"a move to {moved.dtype} on {moved.device}")
        return dataclasses.replace(self, seen_as=moved.dtype)

    def float(self) -> "Logits":
        return self.to(torch.float32)

    def contiguous(self) -> "Logits":
        return self

    def view(self, *shape: Any) -> "Logits":
        return self._shaped(self.like().to("meta").reshape(*shape).shape)

    reshape = view

    def flatten(self, *axes: int, **named: int) -> "Logits":
        return self._shaped(self.like().to("meta").flatten(*axes, **named).shape)

    def __getitem__(self, index: Any) -> "Logits":
        if (
            isinstance(index, Tensor)
            and index.dtype == torch.bool
            and index.ndim < self.hidden.ndim
        ):
            return dataclasses.replace(self, hidden=self.hidden[index])
        items = index if isinstance(index, tuple) else (index,)
        if not all(each is ... or isinstance(each, slice | int) for each in items):
            self._refuse("an index that is no slice, or mask of tokens")
        if ... not in items and len(items) < self.hidden.ndim:
            items = (*items, ...)
        leading, columns = (items, slice(None)) if items[-1] is ... else (items[:-1], items[-1])
        if not isinstance(columns, slice):
            self._refuse("an index of one column")
        hidden = self.hidden[(*leading, slice(None))]
        if columns == slice(None):
            return dataclasses.replace(self, hidden=hidden)
        bias = None if self.bias is None else self.bias[columns]
        return dataclasses.replace(self, hidden=hidden, weight=self.weight[columns], bias=bias)

    def mul(self, factor: Any) -> "Logits":
        if not _is_positive(factor):
            self._refuse(f"a factor that is no positive number, but a {type(factor).__name__}")
        if self.outer is None:
            return dataclasses.replace(self, inner=self.inner * factor)
        return dataclasses.replace(self, outer=self.outer * factor)

    def div(self, divisor: Any) -> "Logits":
        return self.mul(1 / divisor if _is_positive(divisor) else divisor)

    def add(self, bias: Any) -> "Logits":
        columns = self.weight.shape[0]
        fits = (
            isinstance(bias, Tensor) and bias.numel() == columns and bias.shape[-1:] == (columns,)
        )
        if not fits or bias.ndim > self.hidden.ndim or self.outer is not None:
            self._refuse("a sum with something other than a bias")
        added = bias.flatten().float() / self.inner
        return dataclasses.replace(self, bias=added if self.bias is None else self.bias + added)

    __add__ = add  # type: ignore[assignment]
    __mul__ = __rmul__ = mul
    __truediv__ = div

    def tanh(self) -> "Logits":
        if self.outer is not None:
            self._refuse("a second cap")
        return dataclasses.replace(self, outer=1.0)

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        others = [options.pop(name, None) for name in ("weight", "size_average", "reduce")]
        if any(each is not None for each in others):
            self._refuse("a cross entropy with class weights, or its old options")
        if self.hidden.ndim != 2 or target.is_floating_point():
            self._refuse("a cross entropy with soft targets, or over another axis")
        with torch.autocast(self.hidden.device.type, enabled=False):
            loss: Tensor = linear_cross_entropy(
                self.hidden,
                self.weight,
                target,
                linear_bias=self.bias,
                softcap=self.outer,
                temperature=1 / (self.inner * (self.outer or 1)),
                **options,
            )
        return loss

    def _shaped(self, shape: torch.Size) -> "Logits":
        if shape[-1:] != self.weight.shape[:1]:
            self._refuse(f"a new shape {tuple(shape)}")
        return dataclasses.replace(
            self, hidden=self.hidden.reshape(*shape[:-1], self.weight.shape[1])
        )


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


# FSDP2 looks through what a module returns for the tensors that start its backward pass.
register_container(Logits)
