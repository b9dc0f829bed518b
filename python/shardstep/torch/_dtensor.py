"""DTensors, such as FSDP2's and tensor parallelism's parameters, as boxes."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from .. import _core
from .._core import BadValueError
from ._compat import dtensor_over, fsdp_modules, local, spec_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    """Its module is slow to import, and the compiler cannot safely trace `sys.modules`."""
    return hasattr(type(tensor), "redistribute")


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the logical tensor's. A lazy one has no elements yet."""
    return (0,) if torch.nn.parameter.is_lazy(tensor) else tuple((spec_of(tensor) or tensor).shape)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def box_at(
    shape: Sequence[int], placements: Sequence[Any], mesh_shape: Sequence[int], place: Sequence[int]
) -> "_core._Box | None":
    """Return what the rank at `place` in a mesh holds, if that is one box."""
    # For each axis of the tensor, the axes of the mesh in the order in which they cut it. That is
    # their own order, but a strided shard comes after the later axes that its factor counts.
    orders: list[list[int]] = [[] for _ in shape]
    for axis, each in reversed(list(enumerate(placements))):
        if mesh_shape[axis] == 1 or each.is_replicate():
            continue
        if type(each).__name__ not in ("Shard", "_StridedShard"):
            return None
        order = orders[each.dim]
        factors = [math.prod(mesh_shape[a] for a in order[:n]) for n in range(len(order) + 1)]
        if (factor := getattr(each, "split_factor", 1)) not in factors:
            return None
        order.insert(factors.index(factor), axis)
    offset, size = [0] * len(shape), list(shape)
    for dim, order in enumerate(orders):
        for axis in order:
            chunk = -(-size[dim] // mesh_shape[axis])
            start, stop = (min(size[dim], (place[axis] + end) * chunk) for end in (0, 1))
            offset[dim], size[dim] = offset[dim] + start, stop - start
    return tuple(offset), tuple(size)


def place_in(mesh: Any) -> list[int]:
    """FSDP2 and torch's collectives go by a rank's place in each axis's process group.

    That is not its coordinate if the mesh lists its ranks in another order than the group does.
    """
    return [mesh.get_local_rank(axis) if size > 1 else 0 for axis, size in enumerate(mesh.shape)]


def part_of(name: str, tensor: torch.Tensor) -> "_core._Part | None":
    """Return what this rank has of a tensor, unless it is plain or replicated."""
    if (spec := spec_of(tensor)) is None:
        return None
    shape, own = tuple(spec.shape), local(tensor)
    if spec.mesh.get_coordinate() is None:
        return shape, 0, 0, None
    if all(each.is_replicate() for each in spec.placements):
        return None
    box = box_at(shape, spec.placements, spec.mesh.shape, place_in(spec.mesh))
    if box is None or (box[1] != own.shape and (own.numel() or math.prod(box[1]))):
        found = "is not one box" if box is None else f"has shape {tuple(own.shape)}, not {box[1]}"
        raise BadValueError(
            f"weight {json.dumps(name)} has placements {spec.placements}, and this rank's part of "
            f"it {found}; expected a mix of Shard and Replicate, or what fully_shard makes of one"
        )
    return shape, 0, own.numel(), box


def region_of(name: str, tensor: torch.Tensor) -> _core.Region | None:
    return _core.Region(part) if (part := part_of(name, tensor)) else None


def like(param: torch.Tensor, flat: torch.Tensor, tail: tuple[int, ...] = ()) -> torch.Tensor:
    """Return state for this rank's part of `param` as a DTensor placed as it is.

    `tail` is the axes that it has after the parameter's.
    """
    return dtensor_over(flat.view(local(param).shape + tail), spec_of(param), tail)


def drop_gathered_copies(params: Iterable[torch.Tensor]) -> None:
    """FSDP2 may hold whole weights after a forward pass, and would not see its shards change."""
    changed = {id(param) for param in params if is_dtensor(param)}
    for module, owned in fsdp_modules() if changed else ():
        if changed.intersection(map(id, owned)):
            module.reshard()
