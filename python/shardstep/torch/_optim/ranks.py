"""Which ranks a torch optimizer steps with."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch

from ..._communicator import Communicator, refusing
from ..._core import BadValueError, Error
from .._communicator import Comm, device_of, group_under, is_distributed, ranks_of, resolve
from .._compat import spec_of


@dataclass(frozen=True)
class Ranks:
    comm: Communicator | None = None
    zero: bool = False
    from_mesh: bool = False  # Whether the parameters' mesh chose `comm`, and not the user.
    early: bool = False  # Whether ZeRO was asked for when there was no process group.

    @property
    def several(self) -> bool:
        return self.comm is not None and self.comm.world_size > 1


def meshes_of(params: Mapping[str, torch.Tensor], zero: bool) -> dict[Any, str]:
    """Return the meshes of the DTensors among `params`, each with the quoted name of one."""
    meshes: dict[Any, str] = {}
    for name, param in params.items():
        if (spec := spec_of(param)) is not None and spec.mesh not in meshes:
            meshes[spec.mesh] = json.dumps(name)
    if zero and meshes:
        raise BadValueError(
            f"Optimizer: weight {next(iter(meshes.values()))} is a DTensor, which zero=True does "
            "not take; its state is sharded as it is, so leave zero out"
        )
    return meshes


def choose_ranks(params: Mapping[str, torch.Tensor], zero: bool, comm: Comm) -> Ranks:
    """Without ZeRO, a process group is reached through torch: see `with_own_nccl`."""
    device, meshes = device_of(params.values()), meshes_of(params, zero)
    covers = {ranks_of(mesh): (mesh, name) for mesh, name in meshes.items()}
    if comm is None and len(covers) > 1:
        (_, first), (_, other), *_ = covers.values()
        raise BadValueError(
            f"Optimizer: weights {first} and {other} are on meshes of different ranks; "
            "pass comm, such as torch.distributed.group.WORLD"
        )
    given = None if comm is None else resolve(comm, device, native=zero)
    for mesh, _ in covers.values():
        # A comm over one axis of the only mesh stands for all of it.
        on_an_axis = given and given.world_size in mesh.shape and given.world_size < mesh.size()
        if len(covers) == 1 and (given is None or on_an_axis):
            return Ranks(resolve(mesh, device, native=False), from_mesh=given is None)
    if given is None and zero and is_distributed():
        given = resolve(None, device)
    return Ranks(given, zero) if given else Ranks(early=zero)


def with_own_nccl(ranks: Ranks, params: Mapping[str, torch.Tensor]) -> Ranks:
    """Collective. Change to our own NCCL, with its watchdog, unless some rank has a DTensor.

    Two NCCL communicators on one device deadlock unless every rank orders them alike, and FSDP2
    overlaps collectives of its own.
    """
    device = device_of(params.values())
    if ranks.comm is None or (group := group_under(ranks.comm)) is None:
        return ranks
    free = device.type == "cuda" and not meshes_of(params, False)
    if all(ranks.comm._core.share("Optimizer", "free" * free)):
        return Ranks(resolve(group, device))
    return ranks


def refuse_offloading_all(call: str, obstacle: str) -> NoReturn:
    raise BadValueError(
        f"{call}: offload='all' is for a model that one GPU holds, and cannot work with "
        f"{obstacle}; use offload='state'"
    )


def has_stages(ranks: Ranks, params: Mapping[str, torch.Tensor]) -> bool:
    """Collective. Whether the ranks have different parameters, as a pipeline's stages do."""
    own = hashlib.sha256(json.dumps(sorted(params)).encode()).hexdigest()
    return ranks.comm is not None and len(set(ranks.comm._core.share("Optimizer", own))) > 1


@contextlib.contextmanager
def failing_together(
    params: Iterable[object], zero: bool, comm: "Comm | Literal[False]"
) -> Iterator[None]:
    """Around work before `choose_ranks`. If it raises, so do the constructors of the other ranks.

    `params` is read only then, and holds as many parameters as are known.
    """
    try:
        yield
    except Exception:
        known = {str(i): p for i, p in enumerate(params) if isinstance(p, torch.Tensor)}
        with contextlib.suppress(Error):
            comm = None if comm is False else choose_ranks(known, zero, comm).comm
        with refusing(comm):
            raise
