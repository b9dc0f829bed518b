"""State that is all zeros, and takes no memory until someone uses it.

Accelerate copies a new optimizer's state dict to the GPU before it shards the model.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._compat import AS_PLAIN_TENSORS

# What can be asked of one without its values.
_ASKED = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_meta", "is_cuda"}
_ASKED |= {"size", "numel", "dim", "is_floating_point", "__hash__"}


class LazyZeros(torch.Tensor):
    """It becomes a plain tensor on first use. A copy to another device is lazy too."""

    on_use: Callable[[], object]  # It may call `become`.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if (
            name == "to"
            and len(args) == 2
            and isinstance(args[1], torch.device | str)
            and not kwargs
        ):
            own, device = args
            same = torch.empty(0, device=device).device == own.device
            return own if same else lazy_zeros(own.shape, own.dtype, device, lambda: None)
        for each in () if name in _ASKED else _among([*args, *kwargs.values()]):
            each.on_use()
            if isinstance(each, LazyZeros):
                each.become(torch.zeros(each.shape, dtype=each.dtype, device=each.device))
        if name not in _ASKED:
            return func(*args, **kwargs)
        with AS_PLAIN_TENSORS():
            return func(*args, **kwargs)

    def become(self, values: torch.Tensor) -> None:
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(self).clear()
        if (values.device, values.shape) == (self.device, self.shape):
            self.data = values
        else:  # Its parameter has moved or changed since.
            self.data = torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def lazy_zeros(
    shape: torch.Size, dtype: torch.dtype, device: torch.device | str, on_use: Callable[[], object]
) -> LazyZeros:
    with torch.inference_mode(False):
        made = torch.zeros((), dtype=dtype, device=device).expand(shape).data.as_subclass(LazyZeros)
    made.on_use = on_use
    return made


def _among(values: Iterable[object]) -> Iterator[LazyZeros]:
    for value in values:
        if isinstance(value, LazyZeros):
            yield value
        elif isinstance(value, list | tuple):
            yield from _among(value)
