"""A torch optimizer's parameters and their state, as the core is given them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from ... import _core, _warnings
from ..._positions import is_position
from ..._rules import (
    ELEMENT_KEYS,
    MASTER_DTYPES,
    STATE_KEYS,
    STEP,
    VARIANCE,
    lines_of,
    slots_of,
    tail_of,
)
from .._compat import local
from .._dtensor import part_of, shape_of
from .._names import listed_once
from .fsdp import refuse_gathered
from .ranks import Ranks, meshes_of

State: TypeAlias = dict[torch.Tensor, Any]
Rules: TypeAlias = Sequence[tuple[str, dict[str, Any]]]
Interval: TypeAlias = tuple[int, int]


@dataclass
class Members:
    """Parameters by the names of their records in the core."""

    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen: dict[str, torch.Tensor] = field(default_factory=dict)
    removed: dict[str, torch.Tensor] = field(default_factory=dict)  # In no group, but with state.

    def names(self) -> dict[torch.Tensor, str]:
        return {param: name for name, param in (self.trained | self.frozen | self.removed).items()}


def params_of(rules: Rules) -> dict[str, torch.Tensor]:
    return {name: param for name, (param, _) in listed_once([g for _, g in rules]).items()}


def members_of(rules: Rules, state: State, ranks: Ranks, before: Members, used: bool) -> Members:
    """`used` is whether the optimizer has stepped or loaded."""
    members, known = Members(), before.names()
    listed = {param: name for name, (param, _) in listed_once([g for _, g in rules]).items()}
    # Under ZeRO a name stays with its parameter, so that every rank notices when two change places.
    kept = {param: known[param] for param in listed if ranks.zero and param in known}
    taken = set(kept.values())

    def distinct(name: str) -> str:
        while name in taken:
            name += "'"
        taken.add(name)
        return name

    for param, proposed in listed.items():
        kind = members.trained if is_trained(param, state) else members.frozen
        kind[kept.get(param) or distinct(proposed)] = param
    for param, name in known.items():
        entry = {} if param in listed else state.get(param, {})
        # Without a step count, one rank's part may be blank while another's is not.
        judged = ranks.comm is None or STEP in entry or not used
        if entry and not (name in before.trained and judged and is_blank(entry)):
            members.removed[distinct(name)] = param
    meshes_of(members.trained, ranks.zero)
    refuse_gathered(members.trained)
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
    groups = dict(listed_once([group for _, group in rules]).values())
    for param, name in members.names().items():
        entry, weight, part = state.get(param, {}), None, None
        given = tensors_of(entry)
        if name in members.trained and param.is_meta:
            part_of(name, param)
            given = {}
        elif name in members.trained:
            weight, part = local(param), part_of(name, param)
            arrays = given.keys() & ELEMENT_KEYS
            if part or zero:
                given.update({key: flat(key, given[key]) for key in arrays})
            elif any(
                getattr(given[k], "shape", None) != shape_of(param) + tail_of(k) for k in arrays
            ):
                given = {} if is_blank(entry) else given
            if VARIANCE in given:
                drop_other_lines(given, lines_for(name, param, rules[groups[param]]))
        specs[groups.get(param, 0)].append(
            (name, weight, given, part, intervals.get(param), is_position(name))
        )
    return list(zip(rules, specs, strict=True))


def slots_for(param: torch.Tensor, algorithm: str, options: Mapping[str, Any]) -> dict[str, str]:
    return slots_of(algorithm, str(param.dtype).removeprefix("torch."), options)


def lines_for(
    name: str, param: torch.Tensor, rule: tuple[str, dict[str, Any]], call: str = "Optimizer"
) -> tuple[int, ...] | None:
    return lines_of(call, name, shape_of(param), rule)


def drop_other_lines(entry: dict[str, Any], lines: tuple[int, ...] | None) -> None:
    """Variances mean nothing to a rule that has other lines."""
    if lines and VARIANCE in entry and (shape := tuple(np.shape(entry[VARIANCE]))) != lines:
        if not is_blank({VARIANCE: entry[VARIANCE]}):
            _warnings.warn(
                f"a {VARIANCE} of shape {shape} starts afresh, since its group's options now "
                f"give it the shape {lines}"
            )
        del entry[VARIANCE]


def flat(key: str, value: torch.Tensor) -> torch.Tensor:
    """Return an entry of the state with one axis for its elements."""
    return value.reshape(-1, *tail_of(key))


def is_trained(param: torch.Tensor, state: State) -> bool:
    if isinstance(param, torch.nn.UninitializedParameter):
        return False
    if param.requires_grad or isinstance(param, torch.nn.Parameter):
        return param.requires_grad
    # A plain tensor, such as a float32 copy of a weight, may be handed gradients without autograd.
    return param.grad is not None or bool(state.get(param))


def is_plain(param: torch.Tensor) -> bool:
    """Whether it is trained only once it has been handed a gradient, or has state."""
    free = not (param.requires_grad or isinstance(param, torch.nn.Parameter))
    return free and param.is_floating_point()


def enlist(param: torch.Tensor, state: State) -> None:
    """Make a plain tensor count as trained."""
    state[param][STEP] = torch.tensor(0)


def is_blank(entry: dict[str, Any]) -> bool:
    """Whether torch would have made no state yet, and would let the parameter be replaced."""
    kept = entry.keys() & STATE_KEYS - MASTER_DTYPES.keys()
    values = (local(entry[key]) for key in kept if not getattr(entry[key], "is_meta", False))
    return not any(torch.as_tensor(each).any() for each in values)


def tensors_of(entry: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return our own part of a parameter's entry in `state`."""
    given = {key: local(entry[key]) for key in STATE_KEYS if key in entry}
    # The core's own reference to the memory, which `tensor.data = ...` cannot take away.
    given |= {key: each.detach() for key, each in given.items() if isinstance(each, torch.Tensor)}
    if STEP in given:
        given[STEP] = torch.as_tensor(given[STEP]).reshape(()).to(torch.int64)
    return given
