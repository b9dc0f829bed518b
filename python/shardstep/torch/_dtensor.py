"""DTensors, such as FSDP2's parameters, as intervals."""

import json
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from .._core import BadValueError
from ._compat import fsdp_modules, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Part = tuple[tuple[int, ...], int, int]


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    module: Any = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def shard_axis(name: str, tensor: "DTensor") -> int | None:
    """Return the axis of the mesh over which its rows are cut, or None if it is replicated."""
    cut = [axis for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    first = [tensor.placements[axis] for axis in cut[:1]]
    plain = all(type(each).__name__ == "Shard" and each.is_shard(0) for each in first)
    if len(cut) > 1 or not plain or len(tensor.placements) > 2:
        raise BadValueError(
            f"Optimizer: weight {json.dumps(name)} has placements {tensor.placements}, expected "
            "Shard(0) or Replicate(), with at most one more replicated mesh axis"
        )
    return cut[0] if cut else None


def part_of(name: str, tensor: torch.Tensor) -> Part | None:
    """Return the shape, start and stop of a sharded tensor."""
    if not is_dtensor(tensor) or (axis := shard_axis(name, tensor)) is None:
        return None
    mesh, rows, width = tensor.device_mesh, tensor.shape[0], math.prod(tensor.shape[1:])
    each = -(-rows // mesh.size(axis))
    start, stop = (min(rows, (mesh.get_local_rank(axis) + end) * each) for end in (0, 1))
    return tuple(tensor.shape), start * width, stop * width


def local_gradient(name: str, weight: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    if gradient is None or not is_dtensor(weight):
        return gradient
    if not is_dtensor(gradient) or gradient.placements != weight.placements:
        found = gradient.placements if is_dtensor(gradient) else "none"
        raise BadValueError(
            f"step: gradient of {json.dumps(name)} has placements {found}, "
            f"expected its weight's, {weight.placements}"
        )
    return local(gradient)


def like(param: "DTensor", flat: torch.Tensor) -> torch.Tensor:
    """Return state for this rank's part of `param` as a DTensor placed as it is."""
    from torch.distributed.tensor import DTensor

    own = flat.view(local(param).shape)
    return DTensor.from_local(
        own, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def drop_gathered_copies(params: Iterable[torch.Tensor]) -> None:
    """FSDP2 may hold whole weights after a forward pass, and would not see its shards change."""
    changed = {id(param) for param in params if is_dtensor(param)}
    for module, owned in fsdp_modules() if changed else ():
        if changed.intersection(map(id, owned)):
            module.reshard()
