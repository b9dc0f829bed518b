"""State and scratch from torch's allocator. The core only borrows them."""

import contextlib
import contextvars
import functools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ... import _core, _warnings
from ..._state.slots import SLOTS
from .._compat import current_raw_stream, local
from .entries import State

_STREAMS_IN_POOL = 32
_device = functools.cache(torch.device)
_beside_capture = contextvars.ContextVar("beside_capture", default=False)


class Allocator:
    """What the core calls for memory. It must not refer to the core, which keeps it alive."""

    def __init__(self) -> None:
        self._lent = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    def __call__(self, device: str, size: int, stream: int) -> tuple[int, object]:
        if (place := _device(device)).type == "cuda":
            # torch hands memory that is freed to later work on the stream that took it.
            if current_raw_stream(place) != stream:
                other = torch.cuda.get_stream_from_external(stream, place) if stream else None
                with torch.cuda.stream(other or torch.cuda.default_stream(place)):
                    return self(device, size, current_raw_stream(place))
            if _frees_by_stream() and _in_capture(place):
                return 0, None  # The memory would exist only while that graph runs.
        storage = torch.UntypedStorage(size, device=place)  # type: ignore[no-untyped-call]
        self._lent[address := storage.data_ptr()] = storage
        return address, storage

    def owner(self, loading: bool, key: str, own: _core.Tensor, held: Any) -> torch.Tensor:
        """Return a plain tensor that holds the memory of `own`, to replace `held` in the state."""
        lines = held is not None and not loading and SLOTS[key].extent == "lines"
        if lines and held.shape != own.shape and held.any():
            _warnings.warn(
                f"a {key} of shape {tuple(held.shape)} starts afresh, since its group's "
                f"options now give it the shape {own.shape}"
            )
        made = torch.empty(0, dtype=getattr(torch, own.dtype), device=_device(own.device))
        if not all(own.shape):  # With no address, since torch.save refuses two dtypes at one.
            return made.view(own.shape)
        storage, offset = self._lent.get(address := _core.address_of(own)), 0
        if torch.is_tensor(held) and (held := local(held)).data_ptr() == address:
            storage, offset = held.untyped_storage(), int(held.storage_offset())
        elif storage is None or storage.data_ptr() != address:
            return torch.utils.dlpack.from_dlpack(own)  # The core has allocated it.
        return made.set_(storage, offset, own.shape, ())


class LentState:
    """Keeps torch from reusing the state's memory while work on another stream may touch it."""

    def __init__(self) -> None:
        self.allocator = Allocator()
        self._weights: Sequence[torch.Tensor] = ()
        self._streams = set[int]()
        self._in_graphs: dict[int, torch.UntypedStorage] = {}
        self._captured = False

    @torch.inference_mode(False)
    def publish(
        self, core: _core.Optimizer, weights: list[torch.Tensor], state: State, loading: bool
    ) -> None:
        """Make the weights' entries in `state` the owners of the tensors that the core uses."""
        owner = functools.partial(self.allocator.owner, loading)
        if core.hand_over_state(weights, state, torch.Tensor, owner) or not loading:
            self._weights, self._streams, self._captured = weights, set(), False
        if weights and (first := local(weights[0])).is_cuda:  # Steps on this one are not reported.
            self.used_on(torch.cuda.default_stream(first.device), state)

    def used_on(self, stream: torch.cuda.Stream, state: State) -> None:
        if stream.cuda_stream not in self._streams:
            self._streams.add(stream.cuda_stream)
            for tensor in (each for each in self._tensors(state) if each.is_cuda):
                record_use(tensor, stream)

    def used_in_graph(self, state: State) -> None:
        if not self._captured:
            self._captured = True
            self._in_graphs |= {storage.data_ptr(): storage for storage in self.storages(state)}

    def storages(self, state: State) -> list[torch.UntypedStorage]:
        return [tensor.untyped_storage() for tensor in self._tensors(state)]

    def _tensors(self, state: State) -> Iterator[torch.Tensor]:
        entries = map(state.__getitem__, self._weights)
        return (entry[key] for entry in entries for key in SLOTS if key in entry)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is capturing the device's current stream."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Lets set-up run on another stream while a CUDA graph captures the current one."""
    # torch deals its streams out in turn, so a new one may be part of the capture too.
    with contextlib.ExitStack() as stack:
        for _ in range(_STREAMS_IN_POOL):
            if not is_capturing(device):
                break
            stack.callback(_beside_capture.reset, _beside_capture.set(True))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))  # type: ignore[no-untyped-call]
        yield


def record_use(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Keep torch from reusing a tensor's memory before the stream's present work has run."""
    if _frees_by_stream():
        _use_up_warning(stream.device)
        if not tensor.untyped_storage().resizable():  # It is not torch's, which would raise.
            return
    tensor.record_stream(stream)


def _in_capture(device: torch.device) -> bool:
    return _beside_capture.get() or is_capturing(device)


@functools.cache
def _frees_by_stream() -> bool:
    return torch.cuda.get_allocator_backend() == "cudaMallocAsync"


@functools.cache
def _use_up_warning(device: torch.device) -> None:
    """That allocator warns once if the stream is the tensor's own, which nothing can ask."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.empty(1, device=device).record_stream(torch.cuda.current_stream(device))
