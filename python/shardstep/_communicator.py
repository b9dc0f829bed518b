"""Collectives over a fixed set of ranks."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence

from . import _core, _keepalive, _warnings
from ._arguments import integer, named
from ._types import StreamLike, TensorLike

DEFAULT_TIMEOUT = 600.0


class Communicator:
    """The ranks of a job. All make the same calls in the same order.

    Get one from `NcclCommunicator`, `shardstep.torch.communicator` or `bounded`.

    Only `broadcast` checks that the ranks' arguments agree. A floating-point "max" or "min" may
    drop a NaN. Under NCCL, no collective can be captured in a CUDA graph, and a call's two tensors
    may overlap only if the smaller is this rank's part of the larger.
    """

    def __init__(self, core: _core.Communicator, inner: "Communicator | None" = None) -> None:
        self._core = core
        self._inner = inner
        self._timeout: float = inner._timeout if inner else DEFAULT_TIMEOUT

    @property
    def rank(self) -> int:
        """This process's place, from 0."""
        return self._core.rank()

    @property
    def world_size(self) -> int:
        """How many ranks there are."""
        return self._core.world_size()

    @property
    def device(self) -> str:
        """'cpu' or 'cuda:N'."""
        return self._core.device()

    @property
    def max_chunk_bytes(self) -> int | None:
        """The limit on a broadcast's messages, if this communicator is bounded."""
        return self._core.max_chunk_bytes()

    @property
    def inner(self) -> "Communicator | None":
        """The communicator that this one bounds, if any."""
        return self._inner

    def bounded(self, max_chunk_bytes: int) -> "Communicator":
        """Return a communicator over the same ranks whose broadcasts send no larger message."""
        limit = integer("bounded: max_chunk_bytes", max_chunk_bytes, 63)
        return Communicator(self._core.bounded(limit), self)

    def stats(self) -> dict[str, int]:
        """Return `calls`, `bytes_sent` and `max_message_bytes`, of payload on this rank."""
        return self._core.stats()

    def all_reduce(self, x: TensorLike, op: str = "sum", *, stream: StreamLike = None) -> None:
        """Queue the "sum", "max" or "min" of a contiguous tensor over the ranks, in place."""
        _keepalive.keep(self._core.all_reduce(x, op, stream), x)

    def reduce_scatter(
        self, full: TensorLike, out: TensorLike, *, stream: StreamLike = None
    ) -> None:
        """Queue the sum of `full` over the ranks, of which `out` gets this rank's equal part."""
        _keepalive.keep(self._core.reduce_scatter(full, out, stream), full, out)

    def all_gather(self, local: TensorLike, out: TensorLike, *, stream: StreamLike = None) -> None:
        """Queue a copy of every rank's `local` into `out`, in rank order."""
        _keepalive.keep(self._core.all_gather(local, out, stream), local, out)

    def broadcast(
        self,
        tensors: TensorLike | Sequence[TensorLike] | Mapping[str, TensorLike],
        root: int = 0,
        *,
        stream: StreamLike = None,
    ) -> None:
        """Copy the root's bits into one tensor, a list or a dict of them, and wait for it.

        If the ranks' names, shapes, dtypes, roots or limits differ, all raise and nothing is sent.
        Any dtype and strides work, but an expanded view cannot receive.
        """
        with refusing(self):
            if isinstance(tensors, Mapping):
                listed = sorted(named("broadcast: the tensors", tensors).items())
            else:
                given = tensors if isinstance(tensors, Sequence) else [tensors]
                listed = [(str(i), each) for i, each in enumerate(given)]
            root = integer("broadcast: root", root)
        self._core.broadcast(listed, root, stream)

    def close(self) -> None:
        """Wait for queued work and end the communicator, with those bounded from or around it."""
        self._core.close()

    def __repr__(self) -> str:
        limit = "" if self.inner is None else f", max_chunk_bytes={self.max_chunk_bytes}"
        place = f"rank={self.rank}, world_size={self.world_size}, device={self.device!r}"
        return f"{type(self).__name__}({place}{limit})"


class NcclCommunicator(Communicator):
    """A communicator over NCCL. Every rank makes one with the same `nccl_unique_id()`.

    Work that is not done `timeout` seconds after it was queued ends in a `CommunicationError`.
    After Ctrl-C or an uncaught exception, queued collectives get 3 seconds, and NCCL is then
    aborted. If you set a `SIGINT` handler of your own, Ctrl-C does not abort it.
    """

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        world_size: int,
        device: object,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if not isinstance(unique_id, bytes | bytearray) or not isinstance(timeout, int | float):
            raise _core.BadTypeError(
                "NcclCommunicator: expected the id as bytes, and the timeout as a number"
            )
        if os.environ.get("NCCL_COMM_BLOCKING") == "1":
            _warnings.warn(
                "NcclCommunicator: NCCL_COMM_BLOCKING=1 lets a rank that is lost while connections "
                "are made hang the others past the timeout; unset it"
            )
        index = getattr(device, "id", device)  # CuPy's devices have an id.
        core = _core.nccl_communicator(
            bytes(unique_id),
            integer("NcclCommunicator: rank", rank),
            integer("NcclCommunicator: world_size", world_size),
            f"cuda:{index}" if isinstance(index, int) else str(device),
            timeout,
        )
        super().__init__(core)
        self._timeout = timeout
        # At exit it is closed while CUDA is still there. Until then, whoever uses it holds this.
        weakref.finalize(self, core.close)
        atexit.unregister(_leave_on_error)
        atexit.register(_leave_on_error)  # Later than the finalizers' handler, so it runs first.
        if self.device != "cuda:0" and (version := _core.nccl_version()) < 22400:
            _warnings.warn(
                f"NcclCommunicator: NCCL 2.{version // 100 % 100} takes memory on GPU 0 for this "
                f"rank on {self.device}; install NCCL 2.24 or later, or show each rank its own GPU "
                "alone with CUDA_VISIBLE_DEVICES"
            )


def _leave_on_error() -> None:
    if hasattr(sys, "last_value"):  # Python has printed an exception that nothing caught.
        _core.stop_waiting_for_ranks()


def core_of(call: str, comm: object) -> _core.Communicator:
    if not isinstance(comm, Communicator):
        raise _core.BadTypeError(
            f"{call}: comm is a {type(comm).__name__}, expected a Communicator"
        )
    return comm._core


@contextlib.contextmanager
def refusing(comm: object) -> Iterator[None]:
    """Around checks that come before the ranks compare arguments: makes all fail if these do."""
    try:
        yield
    except Exception as error:
        if isinstance(comm, Communicator):
            comm._core.refuse("", ascii(str(error))[1:-1])
        raise
