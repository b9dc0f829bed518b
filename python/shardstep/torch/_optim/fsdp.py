"""Parameters that FSDP2 makes, and that look like plain ones but are not."""

import json
from collections.abc import Mapping

import torch

from ..._core import BadValueError
from .._compat import fsdp_gathered_ids


def refuse_gathered(params: Mapping[str, torch.Tensor]) -> None:
    gathered = fsdp_gathered_ids()
    for name in (name for name, param in params.items() if id(param) in gathered):
        raise BadValueError(
            f"Optimizer: weight {json.dumps(name)} is a copy that FSDP2 has gathered for a forward "
            "pass, and would never be trained; make the optimizer first, or after model.reshard()"
        )
