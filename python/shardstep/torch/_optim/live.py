"""The tensors in an optimizer's `state`, which say when they are pointed at other memory.

`tensor.data = ...` is a common way to move optimizer state. To ask every tensor for its address on
every step would cost more than a small step does.
"""

from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ... import _core


class LiveTensor(torch.Tensor):
    """A view of the core's state. Results of operations on it, and copies, are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _moves: list[None]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":
            self._moves.append(None)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._moves.append(None)
        return super().set_(*args, **kwargs)

    def share_memory_(self) -> torch.Tensor:
        self.data = self.clone().share_memory_()  # type: ignore[no-untyped-call]
        return self

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def live_view(state: _core.Tensor, held: object, moves: list[None]) -> LiveTensor:
    """Return a view of `state` that appends to `moves` when moved: `held`, if it is one."""
    with torch.inference_mode(False):
        view = from_dlpack(state).as_subclass(LiveTensor)
    view._moves = moves
    if isinstance(held, LiveTensor) and held._moves is moves and same_memory(held, view):
        return held
    return view


def same_memory(held: object, view: torch.Tensor) -> bool:
    return isinstance(held, torch.Tensor) and _place(held) == _place(view)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.data_ptr()
