"""Which of a torch optimizer's parameters the core is given, and with what state."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ... import _core
from ..._core import BadValueError
from .._dtensor import local, part_of
from .names import names_of
from .ranks import Ranks, mesh_of

State: TypeAlias = dict[torch.Tensor, Any]
Rules: TypeAlias = Sequence[tuple[str, dict[str, Any]]]

MASTER_DTYPES = {"master": torch.float32, "master_remainder": torch.int16}
STATE_KEYS = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", *MASTER_DTYPES)


@dataclass
class Members:
    specs: list["_core._Group"] = field(default_factory=list)
    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Memory:
    """What a sharded optimizer knows of the parameters that it has trained."""

    intervals: dict[torch.Tensor, tuple[int, int]] = field(default_factory=dict)  # Of flat state.
    # Under ZeRO a name stays with its parameter, so that every rank notices when two change places.
    names: dict[torch.Tensor, str] = field(default_factory=dict)

    def name_of(self, param: torch.Tensor, proposed: str, taken: set[str]) -> str:
        if param in self.names:
            return self.names[param]
        while proposed in taken:
            proposed += "'"
        taken.add(proposed)
        return proposed


def members_of(rules: Rules, state: State, ranks: Ranks, memory: Memory) -> Members:
    members = Members()
    taken = {memory.names[p] for _, group in rules for p in group["params"] if p in memory.names}
    listed: set[torch.Tensor] = set()
    for rule, names in zip(rules, names_of([group for _, group in rules]), strict=True):
        specs: list[_core._Parameter] = []
        for proposed, param in zip(names, rule[1]["params"], strict=True):
            if param in listed:
                continue
            listed.add(param)
            name = memory.name_of(param, proposed, taken)
            if not is_trained(param, state, ranks):
                members.frozen[name] = param
                continue
            members.trained[name] = param
            part = part_of(name, param)
            given = _adoptable(param, state.get(param, {}), whole=part is None and not ranks.zero)
            specs.append((name, local(param), given, part, memory.intervals.get(param)))
        members.specs.append((rule, specs))
    mesh_of(members.trained, ranks.zero)
    _check_apart({name: local(param) for name, param in members.trained.items()})
    return members


def is_trained(param: torch.Tensor, state: State, ranks: Ranks) -> bool:
    if isinstance(param, torch.nn.UninitializedParameter):
        return False
    if param.requires_grad or isinstance(param, torch.nn.Parameter):
        return param.requires_grad
    # A plain tensor, such as a float32 copy of a weight, may be handed gradients without autograd.
    if ranks.comm:  # Another rank may be the only one with a gradient.
        return param.is_floating_point()
    return param.grad is not None or bool(state.get(param))


def is_blank(entry: dict[str, Any]) -> bool:
    """Whether torch would have made no state yet, and would let the parameter be replaced."""
    kept = entry.keys() & STATE_KEYS - MASTER_DTYPES.keys()
    return not any(torch.as_tensor(entry[key]).any() for key in kept)


def _adoptable(param: torch.Tensor, entry: dict[str, Any], whole: bool) -> dict[str, torch.Tensor]:
    given = {key: local(entry[key]) for key in STATE_KEYS if key in entry}
    arrays = given.keys() - {"step"}
    if not whole:
        given.update({key: given[key].flatten() for key in arrays})
    elif any(getattr(given[key], "shape", None) != param.shape for key in arrays) and is_blank(
        entry
    ):
        return {}
    if "step" in given:
        given["step"] = torch.as_tensor(given["step"]).reshape(()).to(torch.int64)
    return given


def _check_apart(weights: dict[str, torch.Tensor]) -> None:
    owners: dict[int, str] = {}
    for name, weight in weights.items():
        if weight.layout != torch.strided or weight.is_meta or weight.numel() == 0:
            continue
        first = owners.setdefault(weight.data_ptr(), name)
        if first != name:
            raise BadValueError(
                f"Optimizer: weights {json.dumps(first)} and {json.dumps(name)} share memory "
                "but have gradients of their own, expected one Parameter used twice"
            )
