"""Which rows of a table a rank has, and how torch is told."""

from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._arguments import integer
from ..._communicator import Communicator
from ..._core import BadTypeError, BadValueError
from ..._shard import FlatLayout
from .._communicator import Comm, group_under, is_distributed, is_mesh, resolve
from .handles import check_shared


class VocabRanks:
    """Copies of a module share its communicator, and each makes its own handle on first use."""

    mesh: Any = None  # If it was given one, FSDP2 and DDP can tell its axis from theirs.

    def __init__(self, comm: Comm, device: torch.device) -> None:
        self.comm: Communicator | None = None
        if comm is not None or is_distributed():
            # A backward pass overlaps torch's own collectives, so these go through torch too.
            self.comm = resolve(comm, device, native=False)
        self.mesh = comm if is_mesh(comm) else None
        self.several = self.comm is not None and self.comm.world_size > 1
        self._handles: dict[object, _core.VocabRows] = {}

    def cut(self, num_embeddings: int) -> None:
        self.size = integer("VocabParallelEmbedding: num_embeddings", num_embeddings, 63)
        if not 1 <= self.size < 2**31:
            raise BadValueError(
                f"VocabParallelEmbedding: num_embeddings is {self.size}, expected 1 to 2^31 - 1"
            )
        if self.mesh is not None and self.mesh.ndim != 1:
            raise BadValueError(
                f"VocabParallelEmbedding: comm is a mesh of {self.mesh.ndim} axes, "
                'expected one of them, such as mesh["tp"]'
            )
        if self.several and self.comm and group_under(self.comm) is None:
            raise BadTypeError(
                "VocabParallelEmbedding: a DTensor needs a process group, expected comm to be one "
                "or to come from shardstep.torch.communicator"
            )
        world_size, rank = (self.comm.world_size, self.comm.rank) if self.comm else (1, 0)
        self.start, self.stop = FlatLayout([self.size], world_size).range(rank)

    def agree(self, rows: Tensor, padding_idx: int | None) -> None:
        """Collective."""
        device = self.comm.device if self.comm and rows.is_meta else str(rows.device)
        table = self._table(rows, "cpu" if device == "meta" else device)
        _core.agree_on_vocab(table, self._core_comm(), padding_idx)

    def check_rows(self, rows: Tensor) -> None:
        if rows.ndim != 2 or len(rows) != self.stop - self.start:
            raise BadValueError(
                f"VocabParallelEmbedding: the weight has shape {tuple(rows.shape)}, expected this "
                f"rank's {self.stop - self.start} rows. Under fully_shard, it is only gathered "
                "inside the forward pass of the module that was sharded"
            )

    def handle(self, rows: Tensor, padding_idx: int | None) -> _core.VocabRows:
        key = rows.device, rows.shape, padding_idx
        if (found := self._handles.get(key)) is None:
            self.check_rows(rows)
            if rows.is_meta:
                raise BadValueError(
                    "VocabParallelEmbedding: the weight is on meta, expected its rows in memory"
                )
            table = self._table(rows, str(rows.device))
            found = _core.VocabRows(table, self._core_comm(), padding_idx, True)
            self._handles[key] = found
        return found

    def check(self) -> None:
        for handle in self._handles.values():
            handle.check()
        if not self.several:
            check_shared(self.size)

    def placed(self, rows: Tensor) -> Tensor:
        """Return this rank's rows as the whole table: on several ranks, a DTensor."""
        if not self.several or self.comm is None:
            return rows
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        kind = torch.device(self.comm.device).type if rows.is_meta else rows.device.type
        group: Any = group_under(self.comm)
        mesh = self.mesh
        if mesh is None or (mesh.device_type != kind and not rows.is_meta):
            with torch.device("cpu"):
                mesh = DeviceMesh.from_group(group, kind)
        shape, stride = torch.Size([self.size, rows.shape[1]]), (rows.shape[1], 1)
        return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)

    def __deepcopy__(self, memo: object) -> "VocabRanks":
        twin = object.__new__(VocabRanks)
        vars(twin).update(vars(self), _handles={})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.several:
            raise BadTypeError("an embedding on several ranks cannot be pickled; use state_dict")
        return {**vars(self), "comm": None, "mesh": None, "_handles": {}}

    def _core_comm(self) -> _core.Communicator | None:
        return self.comm._core if self.comm else None

    def _table(self, rows: Tensor, device: str) -> "_core._Table":
        return rows.shape, str(rows.dtype).removeprefix("torch."), device, self.size, self.start
