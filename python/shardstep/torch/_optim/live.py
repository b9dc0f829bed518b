"""The tensors in `state`, which say when `tensor.data = ...` points them at other memory.

To ask each for its address instead would add a third to the host's time in a step.
"""

from typing import Any

import torch

from ... import _core
from .._compat import PLAIN_RESULTS


class LiveTensor(torch.Tensor):
    """Results of operations on it, and copies, are plain tensors."""

    __torch_function__ = PLAIN_RESULTS
    moves: list[str]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":
            self.moves.append(name)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.moves.append("set_")
        return super().set_(*args, **kwargs)

    def share_memory_(self) -> torch.Tensor:
        self.data = self.clone().share_memory_()  # type: ignore[no-untyped-call]
        return self

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def live(tensor: torch.Tensor, moves: list[str]) -> LiveTensor:
    view = tensor.as_subclass(LiveTensor)
    view.moves = moves
    return view


def live_view(own: _core.Tensor, held: object, moves: list[str]) -> LiveTensor:
    """Return a view of `own`: the one that the user may hold, if it still is one."""
    with torch.inference_mode(False):
        view = live(torch.utils.dlpack.from_dlpack(own), moves)
    ours = isinstance(held, LiveTensor) and held.moves is moves
    return held if ours and _place(held) == _place(view) else view  # type: ignore[return-value]


def _place(tensor: Any) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.data_ptr()
