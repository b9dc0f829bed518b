"""A bfloat16 weight's int16 remainder, as a DTensor that torch can gather.

torch sends no int16 through NCCL or gloo, so a full state dict has it widened to int32.
"""

import copy
import functools
from typing import Any

import torch


def gatherable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int16:
        tensor.__class__ = _subclass()
    return tensor


@functools.cache
def _subclass() -> Any:
    from torch.distributed.tensor import DTensor

    class Remainder(DTensor):
        # No `__slots__` of its own: `async_save` copies those that it finds.

        def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
            wide: Any = self.int()
            return wide.redistribute(*args, **kwargs)  # type: ignore[no-any-return]

        def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            return gatherable(super().to(*args, **kwargs))

        def __deepcopy__(self, memo: Any) -> Any:
            return gatherable(copy.deepcopy(self.detach()))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    return Remainder
