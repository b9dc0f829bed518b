"""A torch optimizer's parameters and their state, as the core is given them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ... import _core
from ..._positions import is_position
from ..._rules import Rules
from ..._state.record import Interval
from ..._state.slots import SLOTS
from .._compat import fsdp_gathered_ids, local
from .._dtensor import part_of
from .._model import realign
from .._names import listed_once
from .entries import State, is_blank, is_trained, tensors_of
from .ranks import Ranks, meshes_of


@dataclass
class Members:
    """Parameters by the names of their records in the core."""

    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen: dict[str, torch.Tensor] = field(default_factory=dict)
    groups: dict[str, int] = field(default_factory=dict)

    def names(self) -> dict[int, str]:
        """By each parameter's id."""
        return {id(param): name for name, param in (self.trained | self.frozen).items()}


def params_of(rules: Rules) -> dict[str, torch.Tensor]:
    return {name: param for name, (param, _) in listed_once([g for _, g in rules]).items()}


def members_of(rules: Rules, state: State, ranks: Ranks, before: Members) -> Members:
    members, listed = Members(), listed_once([group for _, group in rules])
    # Under ZeRO a name stays with its parameter, so that every rank notices when two change places.
    known = before.names() if ranks.zero else {}
    taken = {known.get(id(param)) for param, _ in listed.values()}
    for name, (param, group) in listed.items():
        while name in taken and id(param) not in known:
            name += "'"
        taken.add(name := known.get(id(param), name))
        (members.trained if is_trained(param, state) else members.frozen)[name] = param
        members.groups[name] = group
    meshes_of(members.trained, ranks.zero)
    realign(param for param, _ in listed.values())
    gathered = fsdp_gathered_ids()
    for name in (name for name, param in members.trained.items() if id(param) in gathered):
        raise _core.BadValueError(
            f"Optimizer: weight {json.dumps(name)} is a copy that FSDP2 has gathered for a forward "
            "pass, and would never be trained; make the optimizer first, or after model.reshard()"
        )
    return members


def specs_of(
    members: Members,
    rules: Rules,
    state: State,
    zero: bool,
    intervals: Mapping[torch.Tensor, Interval],
) -> list["_core._Group"]:
    """The core is not shown a weight that it does not train, which may be any kind of tensor.

    Nor is it shown one on the meta device, which is good for a rehearsal only.
    """
    specs: list[list[_core._Parameter]] = [[] for _ in rules]
    for name, param in members.trained.items():
        part, weight = part_of(name, param), None if param.is_meta else local(param)
        given = tensors_of(name, state[param]) if state and param in state else {}
        for key in [key for key in given if SLOTS[key].extent == "elements"]:
            if part or zero:
                given[key] = given[key].reshape(SLOTS[key].shape((-1,)))
            elif given[key].shape != SLOTS[key].shape(local(param).shape) and is_blank(given):
                given = {}  # The weight has changed its shape before it was first stepped.
                break
        interval = intervals.get(param) if zero else None
        spec = name, weight, given, None if weight is None else part, interval, is_position(name)
        specs[members.groups[name]].append(spec)
    for name in members.frozen:
        specs[members.groups[name]].append((name, None, {}, None, None, False))
    return list(zip(rules, specs, strict=True))
