"""State that is all zeros, and takes no memory until someone uses it.

Accelerate copies a new optimizer's state dict to the GPU before it shards the model.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._compat import AS_PLAIN_TENSORS, leaves_of

# Returns the optimizer's own tensor, if it has one. The argument says whether to allocate it.
Live = Callable[[bool], torch.Tensor | None]

# What can be asked of one without its values.
_ASKED = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_meta", "is_cuda"}
_ASKED |= {"size", "numel", "dim", "is_floating_point", "__hash__"}


class LazyZeros(torch.Tensor):
    """On first use it becomes a plain view of the live state. A copy to another device is lazy."""

    live: Live

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _ASKED:
            with AS_PLAIN_TENSORS():
                return func(*args, **kwargs)
        own, *rest = args or [None]
        if (
            name == "to"
            and is_unused(own)
            and len(rest) == 1
            and isinstance(rest[0], torch.device | str)
            and not kwargs
        ):
            same = torch.empty(0, device=rest[0]).device == own.device
            return own if same else lazy_zeros(own.shape, own.dtype, rest[0], lambda _: None)
        for each in leaves_of([args, kwargs]):
            if isinstance(each, LazyZeros):
                each._become(each.live(True))
        return func(*args, **kwargs)

    def _become(self, values: torch.Tensor | None) -> None:
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(self).clear()
        # Its parameter may be gone, or have moved or changed.
        fits = values is not None and (values.device, values.shape) == (self.device, self.shape)
        self.data = values if values is not None and fits else self.new_zeros(self.shape)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def lazy_zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, live: Live
) -> LazyZeros:
    with torch.inference_mode(False):
        made = torch.zeros((), dtype=dtype, device=device).expand(shape).data.as_subclass(LazyZeros)
    made.live = live
    return made


def is_unused(value: object) -> bool:
    """Whether it stands for state that nobody has allocated."""
    return isinstance(value, LazyZeros) and value.live(False) is None
