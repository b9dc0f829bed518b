"""The gradients of DTensors, placed as their weights are.

A rank without a gradient must still take part in the sum of the others' `Partial` ones, and cannot
see that there are any. So a mesh's ranks agree on how each gradient is placed when it first comes.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _core
from ..._core import BadValueError
from .._communicator import resolve
from .._compat import fsdp_modules, local, spec_of, waited
from .._dtensor import box_at, is_dtensor, place_in

Gradients = list[torch.Tensor | None]

# How a gradient lies along one axis of the mesh. Shard(d) is _SHARD + d.
_MISSING, _AS_WEIGHT, _REPLICATE, _SUM, _MEAN, _SHARD = range(6)
_UNKNOWN = 1000


class MeshGradients:
    def __init__(self, trained: Mapping[str, torch.Tensor], before: "MeshGradients | None") -> None:
        self._names, self._params = list(trained), list(trained.values())
        # FSDP2 places its gradients itself.
        owned = {id(param) for _, params in fsdp_modules() for param in params}
        self._rows: dict[Any, list[int]] = defaultdict(list)  # By mesh, in order of their names.
        self._others: list[int] = []
        for row in sorted(range(len(trained)), key=self._names.__getitem__):
            if is_dtensor(param := self._params[row]):
                mesh = param.device_mesh
                placed = id(param) in owned or mesh.size() == 1 or mesh.get_coordinate() is None
                (self._others if placed else self._rows[mesh]).append(row)
        known = before._agreed.items() if before else ()
        self._agreed: dict[torch.Tensor, list[int]] = dict(known)
        self._stand_ins: set[int] = set()

    def read(self, core: _core.Optimizer, reduce: bool) -> Gradients:
        """Collective. Return each weight's local gradient, and leave `.grad` as it is."""
        gradients = [None if p.grad is None else waited(local(p.grad)) for p in self._params]
        for row in self._others:
            if set(self._codes(row)) - {_MISSING, _AS_WEIGHT}:
                raise self._refusal(row)
        stand_ins = set[int]()
        for mesh, rows in self._rows.items() if reduce else ():
            codes = {row: self._codes(row) for row in rows}
            if any(self._is_news(row, own) for row, own in codes.items()):
                self._agree(mesh, codes)
            moved = [
                row for row in rows if set(self._agreed.get(self._params[row], ())) - {_AS_WEIGHT}
            ]
            stand_ins.update(row for row in moved if gradients[row] is None)
            self._place(mesh, moved, gradients)
        for row in stand_ins | self._stand_ins:
            core.set_stand_in(self._names[row], row in stand_ins)
        self._stand_ins = stand_ins
        return gradients

    def _codes(self, row: int) -> list[int]:
        spec, gradient = spec_of(self._params[row]), self._params[row].grad
        if gradient is None or not is_dtensor(gradient):
            return [_MISSING if gradient is None else _UNKNOWN] * len(spec.placements)
        if gradient.placements == spec.placements:
            return [_AS_WEIGHT] * len(spec.placements)
        return [
            _AS_WEIGHT if own == wanted or size == 1 else _code_of(own)
            for own, wanted, size in zip(
                gradient.placements, spec.placements, spec.mesh.shape, strict=True
            )
        ]

    def _is_news(self, row: int, own: list[int]) -> bool:
        agreed = self._agreed.get(self._params[row])
        return agreed is None or (own[0] != _MISSING and own != agreed)

    def _agree(self, mesh: Any, codes: Mapping[int, list[int]]) -> None:
        device = local(self._params[next(iter(codes))]).device
        table = torch.tensor(list(codes.values()), dtype=torch.int32, device=device)
        _all_reduce(table, mesh, range(mesh.ndim), "max")
        for (row, own), agreed in zip(codes.items(), table.tolist(), strict=True):
            if _UNKNOWN in agreed or (own[0] != _MISSING and own != agreed):
                raise self._refusal(row)
            if agreed[0] != _MISSING:
                self._agreed[self._params[row]] = agreed

    def _place(self, mesh: Any, rows: Sequence[int], gradients: Gradients) -> None:
        # Sums of replicated weights' gradients share one all-reduce for each axis.
        buckets: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row in rows:
            param = self._params[row]
            codes = self._agreed[param]
            pairs = zip(codes, spec_of(param).placements, strict=True)
            if all(c == _AS_WEIGHT or (c in (_SUM, _MEAN) and p.is_replicate()) for c, p in pairs):
                buckets[tuple(codes)].append(row)
            else:
                gradients[row] = _redistributed(param, gradients[row], codes)
        for bucket, members in buckets.items():
            weights = [local(self._params[row]) for row in members]
            sizes = [weight.numel() for weight in weights]
            flat = torch.zeros(sum(sizes), dtype=torch.float32, device=weights[0].device)
            for row, weight, part in zip(members, weights, flat.split(sizes), strict=True):  # type: ignore[no-untyped-call]
                given, gradients[row] = gradients[row], part.view(weight.shape)
                if given is not None:
                    part.view(weight.shape).copy_(given.detach())
            _all_reduce(
                flat, mesh, [axis for axis, c in enumerate(bucket) if c != _AS_WEIGHT], "sum"
            )
            if _MEAN in bucket:
                flat /= math.prod(mesh.size(axis) for axis, c in enumerate(bucket) if c == _MEAN)

    def _refusal(self, row: int) -> BadValueError:
        param = self._params[row]
        found = param.grad.placements if is_dtensor(param.grad) else "none"
        return BadValueError(
            f"step: gradient of {json.dumps(self._names[row])} has placements {found} on this "
            f"rank, expected its weight's, {spec_of(param).placements}, or on all ranks the same "
            "mix of Shard, Replicate and a Partial sum or mean"
        )


def _code_of(placement: Any) -> int:
    if type(placement).__name__ == "Partial":
        return {"sum": _SUM, "avg": _MEAN}.get(placement.reduce_op, _UNKNOWN)
    if type(placement).__name__ == "Shard":
        return _SHARD + int(placement.dim)
    return _REPLICATE if placement.is_replicate() else _UNKNOWN


def _all_reduce(tensor: torch.Tensor, mesh: Any, axes: Sequence[int], op: str) -> None:
    for axis in axes:
        resolve(mesh.get_group(axis), tensor.device, native=False).all_reduce(tensor, op)


@torch.no_grad()
def _redistributed(param: Any, own: torch.Tensor | None, codes: Sequence[int]) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, named = (
        param.device_mesh,
        {_REPLICATE: Replicate(), _SUM: Partial(), _MEAN: Partial("avg")},
    )
    placements = [
        wanted if code == _AS_WEIGHT else named.get(code) or Shard(code - _SHARD)
        for code, wanted in zip(codes, param.placements, strict=True)
    ]
    if own is None:
        whole = [Replicate() if each.is_partial() else each for each in placements]
        box = box_at(param.shape, whole, mesh.shape, place_in(mesh))
        own = local(param).new_zeros(box[1] if box else ())
    wide = DTensor.from_local(
        own.float(), mesh, placements, shape=param.shape, stride=param.stride()
    )
    return waited(local(wide.redistribute(mesh, param.placements)))
