"""One rank's flat part of a state tensor, in a form that `torch.distributed.checkpoint` reshards.

It takes any plain tensor to be the same on every rank, and would save one rank's part alone.
"""

import math
from typing import Any

import torch

from ..._shard import flat_region
from .._compat import PLAIN_RESULTS

Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offsets and sizes.


class _Size(list[int]):
    """A part's own size, which also equals that of the whole tensor.

    Loading compares `size()` with the saved size, and `async_save` copies that many elements. It is
    a list because a tuple on the left of `!=` would not ask another tuple.
    """

    def __init__(self, own: torch.Size, whole: torch.Size) -> None:
        super().__init__(own)
        self._equals, self.numel = (own, whole), own.numel

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | list) and tuple(other) in self._equals

    def __ne__(self, other: object) -> bool:
        return not self == other


class ZeroPart(torch.Tensor):
    """Results of arithmetic on it are plain tensors, and so is what `torch.save` writes."""

    __torch_function__ = PLAIN_RESULTS
    whole: torch.Size
    interval: tuple[int, int]  # Along its first axis. Packed moments have a second.

    def size(self, dim: int | None = None) -> Any:
        return _Size(self.shape, self.whole) if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "ZeroPart":
        return zero_part(self._plain().to(*args, **kwargs), self.whole, self.interval)

    def new_empty(self, *args: Any, **kwargs: Any) -> "ZeroPart":
        # async_save begins its copy with this, and then adds the storage and our attributes.
        return zero_part(self._plain().new_empty(*args, **kwargs), self.whole, self.interval)

    def __deepcopy__(self, memo: object) -> "ZeroPart":
        return zero_part(self.clone(), self.whole, self.interval)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.whole),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in self._boxes()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        at = 0
        for offsets, sizes in self._boxes():
            if offsets == tuple(index.offset):
                return self._plain().view(-1)[at : at + math.prod(sizes)].view(sizes)
            at += math.prod(sizes)
        raise ValueError(f"this rank has no part of {index.fqn} at {index.offset}")

    def _plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def _boxes(self) -> list[Box]:
        if self.whole.numel() == 0:  # It must still be listed.
            return [((0,) * len(self.whole), tuple(self.whole))]
        start, stop = (end * self.shape[1:].numel() for end in self.interval)
        return flat_region(tuple(self.whole), (start, stop)).boxes()


def zero_part(flat: torch.Tensor, whole: torch.Size, interval: tuple[int, int]) -> ZeroPart:
    part = flat.as_subclass(ZeroPart)
    part.whole, part.interval = whole, interval
    return part
