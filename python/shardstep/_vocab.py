"""An embedding table whose rows are spread over ranks, for any tensors that speak DLPack."""

from typing import Any, TypeVar

from . import _core, _keepalive
from ._arguments import integer
from ._communicator import Communicator, core_of, refusing
from ._shard import Shard
from ._types import StreamLike, TensorLike

Self = TypeVar("Self", bound="VocabEmbedding")


def padding_of(padding_idx: int | None) -> int | None:
    return None if padding_idx is None else integer("VocabEmbedding: padding_idx", padding_idx, 63)


class VocabEmbedding:
    """Looks ids up in a table of which this rank has the rows from `vocab_start`.

    The constructor and `forward` are collective, and every rank gives the same ids. The ranks' rows
    must tile the vocabulary. `weight_shard` is contiguous, and is used where it lies.

    The ranks' ids are not compared. Allocating a result waits for the GPU, so to avoid that give
    `forward` an `out` and `backward` an `into`.
    """

    def __init__(
        self,
        weight_shard: TensorLike,
        vocab_size: int,
        vocab_start: int,
        comm: Communicator | None = None,
        padding_idx: int | None = None,
        *,
        stream: StreamLike = None,
    ) -> None:
        ranks = None if comm is None else core_of("VocabEmbedding", comm)
        with refusing(comm):
            held = _core.vocab_shard(weight_shard, stream)
            size = integer("VocabEmbedding: vocab_size", vocab_size, 63)
            start = integer("VocabEmbedding: vocab_start", vocab_start, 63)
            padding = padding_of(padding_idx)
        table = held.shape, held.dtype, held.device, size, start
        _core.agree_on_vocab(table, ranks, padding)
        self._rows, self._comm = _core.VocabRows(table, ranks, padding, False), comm
        width = held.shape[1]
        self._weight = Shard(
            weight_shard, (size, width), self.vocab_start * width, self.vocab_end * width
        )

    @classmethod
    def from_full(
        cls: type[Self],
        weight: TensorLike,
        comm: Communicator | None = None,
        padding_idx: int | None = None,
        *,
        stream: StreamLike = None,
    ) -> Self:
        """Copy this rank's `ceil(vocabulary / world_size)` rows of a whole table. Collective."""
        ranks = None if comm is None else core_of("VocabEmbedding", comm)
        with refusing(comm):
            rows, size, start = _core.own_rows(weight, ranks, stream)
        return cls(rows, size, start, comm, padding_idx, stream=stream)

    @property
    def weight(self) -> Shard:
        """This rank's rows, to put in a `Group`."""
        return self._weight

    @property
    def vocab_start(self) -> int:
        """This rank's first id."""
        return self._rows.start()

    @property
    def vocab_end(self) -> int:
        """One past this rank's last id."""
        return self._rows.stop()

    def forward(
        self, ids: TensorLike, *, out: TensorLike | None = None, stream: StreamLike = None
    ) -> Any:
        """Queue the lookup of int32 or int64 ids, and return `out`, by default a new `Tensor`."""
        result, in_use = self._rows.forward(self._weight.local, ids, out, stream)
        _keepalive.keep(in_use, self._weight, ids, result)
        return result

    def backward(
        self,
        ids: TensorLike,
        grad_out: TensorLike,
        into: TensorLike | None = None,
        *,
        stream: StreamLike = None,
    ) -> Any:
        """Queue and return the gradient of this rank's rows: added to `into`, or a new `Tensor`.

        The sums are float32, in a fixed order. Rows of `into` that no id names are not touched.
        """
        result, in_use = self._rows.backward(self._weight.local, ids, grad_out, into, stream)
        _keepalive.keep(in_use, ids, grad_out, result)
        return result

    def check(self) -> None:
        """Wait for the calls so far, and raise an `IndexError` if a GPU met an id out of range."""
        self._rows.check()

    def __repr__(self) -> str:
        size, width = self._weight.shape
        return f"VocabEmbedding({size}, {width}, rows {self.vocab_start} to {self.vocab_end})"
