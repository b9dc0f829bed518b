"""Which ranks a torch optimizer steps with."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._communicator import Communicator, refusing
from ..._core import BadValueError, Error
from .._communicator import Comm, device_of, is_distributed, resolve
from .._dtensor import is_dtensor, shard_axis


@dataclass(frozen=True)
class Ranks:
    comm: Communicator | None = None
    zero: bool = False
    replicas: Communicator | None = None
    from_mesh: bool = False  # Whether the parameters' mesh chose `comm`, and not the user.
    early: bool = False  # Whether ZeRO was asked for when there was no process group.


def mesh_of(params: Mapping[str, torch.Tensor], zero: bool) -> tuple[Any, int] | None:
    """Return the one mesh of the DTensors among `params`, and its axis that cuts them."""
    found = {name: param for name, param in params.items() if is_dtensor(param)}
    if not found:
        return None
    first, mesh = next((name, param.device_mesh) for name, param in found.items())
    if zero:
        raise BadValueError(
            f"Optimizer: weight {json.dumps(first)} is a DTensor, which zero=True does not take"
        )
    axes = set()
    for name, param in found.items():
        axes.add(shard_axis(name, param))
        if not _same_ranks(param.device_mesh, mesh) or len(axes - {None}) > 1:
            raise BadValueError(
                f"Optimizer: weights {json.dumps(first)} and {json.dumps(name)} are on different "
                "meshes or mesh axes, expected one; give each its own optimizer"
            )
    return mesh, next((axis for axis in axes if axis is not None), mesh.ndim - 1)


def _same_ranks(a: Any, b: Any) -> bool:
    """An embedding makes a mesh of its own, whose axis has no name."""
    return bool(a == b or a.mesh.tolist() == b.mesh.tolist())


def choose_ranks(params: Mapping[str, torch.Tensor], zero: bool, comm: Comm) -> Ranks:
    device = device_of(params.values())
    if found := mesh_of(params, zero):
        # Two NCCL communicators on one device deadlock unless every rank orders them alike, and
        # FSDP2 overlaps collectives of its own. So these go through torch.
        mesh, axis = found
        shards = resolve(mesh.get_group(axis) if comm is None else comm, device, native=False)
        replicas = (
            resolve(mesh.get_group(1 - axis), device, native=False) if mesh.ndim > 1 else None
        )
        return Ranks(shards, False, replicas, comm is None)
    if comm is None and not (zero and is_distributed()):
        return Ranks(early=bool(zero))
    return Ranks(resolve(comm, device), bool(zero))


@contextlib.contextmanager
def failing_together(params: Iterable[object], zero: bool, comm: Comm) -> Iterator[None]:
    """Around work before `choose_ranks`. If it raises, so do the constructors of the other ranks.

    `params` is read only then, and holds as many parameters as are known.
    """
    try:
        yield
    except Exception:
        known = {str(i): p for i, p in enumerate(params) if isinstance(p, torch.Tensor)}
        with contextlib.suppress(Error):
            comm = choose_ranks(known, zero, comm).comm
        with refusing(comm):
            raise
