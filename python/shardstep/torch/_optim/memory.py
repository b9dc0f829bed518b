"""State and scratch from torch's allocator. The core only borrows them."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch

from ... import _core
from ..._rules import STATE_KEYS
from .._compat import local
from .members import State


class Allocator:
    """What the core calls for memory. It must not refer to the core, which keeps it alive."""

    def __init__(self) -> None:
        self._lent = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    def __call__(self, device: str, size: int, stream: int) -> tuple[int, object]:
        with contextlib.ExitStack() as stack:
            # torch hands memory that is freed to later work on the stream that took it.
            if device != "cpu" and torch.cuda.current_stream(device).cuda_stream != stream:
                stack.enter_context(
                    torch.cuda.stream(torch.cuda.get_stream_from_external(stream, device))
                )
            storage = torch.UntypedStorage(size, device=device)  # type: ignore[no-untyped-call]
        self._lent[storage.data_ptr()] = storage
        return storage.data_ptr(), storage

    @torch.inference_mode(False)
    def tensor_over(self, own: _core.Tensor, held: object) -> torch.Tensor:
        """Return a tensor that holds the memory of `own`: `held`, if that does."""
        view = torch.utils.dlpack.from_dlpack(own)
        if isinstance(held, torch.Tensor) and _place(held) == _place(view):
            if type(held) is torch.Tensor and not held.is_inference():
                return held
            return _moved(view, held.untyped_storage(), int(held.storage_offset()))
        if view.numel() == 0:
            return torch.empty_like(view)
        storage = self._lent.get(view.data_ptr())
        if storage is None or storage.data_ptr() != view.data_ptr():
            return view  # The core was given it.
        return _moved(view, storage, 0)


class LentState:
    """Keeps torch from reusing the state's memory while work on another stream may touch it."""

    def __init__(self) -> None:
        self._weights: Sequence[torch.Tensor] = ()
        self._streams = set[int]()
        self._in_graphs: dict[int, torch.UntypedStorage] = {}
        self._captured = False

    def renew(self, weights: Sequence[torch.Tensor], state: State) -> None:
        self._weights, self._streams, self._captured = weights, set(), False
        if weights and (own := local(weights[0])).is_cuda:  # Steps on this one are not reported.
            self.used_on(torch.cuda.default_stream(own.device), state)

    def used_on(self, stream: torch.cuda.Stream, state: State) -> None:
        if stream.cuda_stream not in self._streams:
            self._streams.add(stream.cuda_stream)
            for tensor in self._tensors(state):
                tensor.record_stream(stream)

    def used_in_graph(self, state: State) -> None:
        if not self._captured:
            self._captured = True
            self._in_graphs |= {storage.data_ptr(): storage for storage in self.storages(state)}

    def storages(self, state: State) -> list[torch.UntypedStorage]:
        return [tensor.untyped_storage() for tensor in self._tensors(state)]

    def _tensors(self, state: State) -> Iterator[torch.Tensor]:
        entries = map(state.__getitem__, self._weights)
        return (entry[key] for entry in entries for key in STATE_KEYS if key in entry)


def _moved(view: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
    return view.new_empty(0).set_(storage, offset, view.shape, view.stride())


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.data_ptr()
