"""Sends a sharded model's weights to ranks that want them whole, through bounded broadcasts."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _core
from .._arguments import integer
from .._communicator import Communicator, refusing
from .._core import BadTypeError, BadValueError, Region
from .._errors import retold
from .._shard import flat_region
from .._state.catalog import Catalog, Listed
from .._state.rank_group import RankGroup
from .._state.record import Record
from ._communicator import Comm, device_of, gpu_of, resolve
from ._compat import hides_dtensors, is_fsdp_module, local
from ._dtensor import dtype_name, is_dtensor, region_of, shape_of
from ._model import Model
from ._names import names_of
from ._surroundings import fsdp1_among

_CALL = "send_weights"  # Both sides are in the same call, as far as the ranks compare that.
_CPU = torch.device("cpu")


class _Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    senders: dict[Region, int]  # One rank for each distinct region.


class _Piece(NamedTuple):
    weight: _Weight
    region: Region  # All that its sender has.
    part: Region
    at: int  # In its message, in bytes.


class _Transfer:
    """The messages, which every rank works out alike. Each is broadcast by the rank that has it."""

    def __init__(
        self,
        comm: Communicator,
        own: Sequence[Listed],
        budget: int | None,
        gpu: torch.device | None,
    ) -> None:
        ranks = RankGroup(_CALL, comm)
        budgets, have_gpus = map(set, zip(*ranks.gather([budget, gpu is not None]), strict=True))
        if len(budgets := budgets - {None}) != 1:
            found = f"max_chunk_bytes is {sorted(budgets)}" if budgets else "no rank sends"
            raise BadValueError(f"{_CALL}: {found}, expected senders with one max_chunk_bytes")
        (self._budget,) = budgets
        with retold(f"{_CALL}: "):
            catalog = Catalog(ranks, own)
            self.weights = [_weight_of(catalog, name, self._budget) for name in catalog.mentions]
        self._comm = comm.bounded(self._budget)
        self.device = gpu if gpu is not None and all(have_gpus) else torch.device(comm.device)
        total = sum(_bytes_of(each) + each.dtype.itemsize for each in self.weights)
        with refusing(comm):
            self._staging = torch.empty(
                min(self._budget, total), dtype=torch.uint8, device=self.device
            )
        comm._core.agree(_CALL, [])

    def batches(self) -> Iterator[list[_Weight]]:
        """Small weights go together, so that they can share messages."""
        batch, size = list[_Weight](), 0
        for weight in self.weights:
            if batch and size + _bytes_of(weight) > self._budget:
                yield batch
                batch, size = [], 0
            batch.append(weight)
            size += _bytes_of(weight)
        yield batch

    def messages(self, batch: Sequence[_Weight]) -> Iterator[tuple[int, list[_Piece]]]:
        held = [(rank, each, region) for each in batch for region, rank in each.senders.items()]
        held.sort(key=lambda item: item[0])
        for root, items in itertools.groupby(held, key=lambda item: item[0]):
            pieces, end = list[_Piece](), 0
            for _, weight, region in items:
                width, first = weight.dtype.itemsize, 0
                while first < region.size:
                    end += -end % width
                    if (count := min((self._budget - end) // width, region.size - first)) <= 0:
                        yield root, pieces
                        pieces, end = [], 0
                        continue
                    pieces.append(_Piece(weight, region, region.part(first, count), end))
                    first, end = first + count, end + count * width
            yield root, pieces

    def broadcast(self, root: int, pieces: Sequence[_Piece]) -> None:
        last = pieces[-1]
        size = last.at + last.part.size * last.weight.dtype.itemsize
        self._comm.broadcast(self._staging[:size], root)

    def boxes(self, piece: _Piece) -> Iterator[tuple[Any, Any, torch.Tensor]]:
        """Yield each box's offset and size, and its elements in the message."""
        at, dtype = piece.at, piece.weight.dtype
        for offset, size in piece.part.boxes():
            end = at + math.prod(size) * dtype.itemsize
            yield offset, size, self._staging[at:end].view(dtype).view(size)
            at = end


@torch.no_grad()
def send_weights(
    model: torch.nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_chunk_bytes: int = 64 << 20,
    comm: Comm = None,
) -> None:
    """Send every parameter and persistent buffer to the ranks that call `receive_weights`.

    All ranks of `comm`, by default the whole job, call one of the two. The model may be spread over
    the senders in any layout. Floating-point parameters are cast to `dtype`, if it is given, but
    not those that a Hugging Face model keeps in float32. A tied weight goes under its first name.
    Senders with the same name are taken for replicas, so stages must keep the whole model's names.
    """
    params = model.parameters() if isinstance(model, torch.nn.Module) else ()
    device = device_of(params)
    ranks = resolve(comm, device, native=False)
    with refusing(ranks):
        if not isinstance(model, torch.nn.Module):
            raise BadTypeError(f"{_CALL}: model is a {type(model).__name__}, expected a Module")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise BadTypeError(
                f"{_CALL}: dtype is {dtype!r}, expected a floating-point torch.dtype"
            )
        budget = integer(f"{_CALL}: max_chunk_bytes", max_chunk_bytes, 63)
        tensors, uncast = _tensors_of(model)
        listed = []
        for name, tensor in tensors.items():
            region = region_of(name, tensor) or flat_region(shape_of(tensor))
            sent = tensor.dtype if dtype is None or name in uncast else dtype
            listed.append((Record(name, shape_of(tensor), {"weight": dtype_name(sent)}), [region]))
    transfer = _Transfer(ranks, listed, budget, gpu_of(ranks, device))
    for batch in transfer.batches():
        for root, pieces in transfer.messages(batch):
            for piece in pieces if root == ranks.rank else ():
                ((origin, _),) = piece.region.boxes()
                for offset, size, staged in transfer.boxes(piece):
                    within = [a - b for a, b in zip(offset, origin, strict=True)]
                    staged.copy_(local(tensors[piece.weight.name])[_slices(within, size)])
            transfer.broadcast(root, pieces)


def receive_weights(
    *, device: torch.device | str | int | None = None, comm: Comm = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and the whole tensor of all that the other ranks give to `send_weights`.

    The tensors are new, and on `device`, by default where the messages arrive. If the loop is left
    early, or the iterator is closed or dropped, the rest is received and thrown away.
    """
    try:
        wanted = None if device is None else torch.empty(0, device=device).device
    except Exception:
        with refusing(resolve(comm, _CPU, native=False)):
            raise
    ranks = resolve(comm, wanted or _CPU, native=False)
    gpu = gpu_of(ranks, wanted)
    received = _receive(_Transfer(ranks, [], None, gpu), wanted)
    next(received)  # From here on, closing it receives the rest.
    return received


def _receive(
    transfer: _Transfer, device: torch.device | None
) -> Iterator[tuple[str, torch.Tensor]]:
    batches, messages = transfer.batches(), iter(list[tuple[int, list[_Piece]]]())
    try:
        yield "", torch.empty(0)
        for batch in batches:
            messages = transfer.messages(batch)
            whole = {
                each.name: torch.empty(
                    each.shape, dtype=each.dtype, device=device or transfer.device
                )
                for each in batch
            }
            for root, pieces in messages:
                transfer.broadcast(root, pieces)
                for piece in pieces:
                    for offset, size, staged in transfer.boxes(piece):
                        whole[piece.weight.name][_slices(offset, size)].copy_(staged)
            for name in list(whole):
                yield name, whole.pop(name)
    except (_core.Error, KeyboardInterrupt):
        raise
    except BaseException:  # Closing raises GeneratorExit.
        for message in itertools.chain(messages, *map(transfer.messages, batches)):
            transfer.broadcast(*message)
        raise


def _tensors_of(model: torch.nn.Module) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Return them by name, and the names of those that must keep their dtype."""
    for module in filter(is_fsdp_module, model.modules()):
        module.reshard()  # type: ignore[operator]
    known, params = Model.of(model), dict([*model.named_parameters(), *_hidden_by_ddp(model)])
    buffers = {id(site.tensor) for site in known.buffers().values()}
    listed = params | {name: each for name, each in model.named_buffers() if id(each) in buffers}
    (names,) = names_of([{"params": listed, "param_names": listed}])
    tensors = dict(zip(names, listed.values(), strict=True))
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise BadValueError(
                f"{_CALL}: {json.dumps(name)} is lazy, sparse or on the meta device"
            )
    if slicer := fsdp1_among(tensors):
        slicer.refuse(_CALL)
    wide = known.float32_among(name for name in names if tensors[name].dtype == torch.float32)
    return tensors, wide | {
        name
        for name, each in tensors.items()
        if id(each) in buffers or not each.is_floating_point()
    }


def _hidden_by_ddp(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """From its first forward pass on, DDP over a mesh keeps DTensors as plain attributes."""
    for path, module in model.named_modules():
        if hides_dtensors(module):
            for inner, owner in module.named_modules(prefix=path):
                for name, value in vars(owner).items():
                    if is_dtensor(value):
                        yield f"{inner}.{name}".removeprefix("."), value


def _weight_of(catalog: Catalog, name: str, budget: int) -> _Weight:
    record, tiling = catalog.mentions[name][0].record, catalog.tiling(name)
    if (dtype := getattr(torch, record.arrays["weight"])).itemsize > budget:
        raise BadValueError(
            f"{json.dumps(name)} has elements of {dtype.itemsize} bytes, "
            f"but max_chunk_bytes is {budget}"
        )
    senders = {
        region: ranks[0] for region, ranks in zip(tiling.regions, tiling.holders, strict=True)
    }
    return _Weight(name, record.shape, dtype, senders)


def _bytes_of(weight: _Weight) -> int:
    return math.prod(weight.shape) * weight.dtype.itemsize


def _slices(offset: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + count) for start, count in zip(offset, size, strict=True))
