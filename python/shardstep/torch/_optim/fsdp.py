"""Parameters that FSDP makes, and that look like plain ones but are not."""

import json
from collections.abc import Mapping

import torch

from ... import _warnings
from ..._core import BadValueError
from .._compat import fsdp1_shard_ids, fsdp_gathered_ids
from .._names import unwrapped


def refuse_gathered(params: Mapping[str, torch.Tensor]) -> None:
    if name := _first_among(params, fsdp_gathered_ids()):
        raise BadValueError(
            f"Optimizer: weight {name} is a copy that FSDP2 has gathered for a forward pass, and "
            "would never be trained; make the optimizer first, or after model.reshard()"
        )


def fsdp1_shard(params: Mapping[str, torch.Tensor]) -> str | None:
    """Return the quoted name of one that is only this rank's piece, without its shape or place."""
    return _first_among(params, fsdp1_shard_ids(params.values()))


def refuse_fsdp1(shard: str | None, needing_the_whole: str) -> None:
    if shard:
        raise BadValueError(
            f"weight {shard} is a flat shard of FullyShardedDataParallel's, and "
            f"{needing_the_whole} needs to see the whole; shard the model with fully_shard instead"
        )


def warn_of_fsdp1(shard: str) -> None:
    _warnings.warn(
        f"weight {shard} is a flat shard of FullyShardedDataParallel's, so each rank decides alone "
        "whether to skip a step, and reports its own norm; shard the model with fully_shard instead"
    )


def _first_among(params: Mapping[str, torch.Tensor], ids: set[int]) -> str | None:
    return next(
        (json.dumps(unwrapped(name)) for name, param in params.items() if id(param) in ids), None
    )
