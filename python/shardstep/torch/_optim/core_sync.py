"""Keeps the core in step with a torch optimizer's `param_groups` and `state`.

torch lets users change both at any time, so every step first asks whether they have.
"""

import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch

from ... import _core, _keepalive, _warnings
from ..._communicator import refusing
from ..._core import BadValueError
from ..._rules import STATE_KEYS, line_options, state_options
from ..._types import StreamLike, TensorLike
from .._communicator import device_of
from .._compat import local, spec_of
from .._dtensor import is_dtensor
from .._model import mark_trained
from .._names import NameKeeper, listed_once
from .following import Followers
from .formats import Formats
from .gradients import Gradients, MeshGradients
from .members import (
    Interval,
    Members,
    Rules,
    State,
    enlist,
    is_plain,
    is_trained,
    members_of,
    specs_of,
    tensors_of,
)
from .memory import Allocator, LentState, is_capturing, record_use
from .ranks import Ranks

T = TypeVar("T")

_KEYS = frozenset(STATE_KEYS)
_grad = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class Call(NamedTuple):
    """What a call of the optimizer's finds in it."""

    name: str
    rules: Rules
    state: State
    guard: dict[str, Any]
    stream: StreamLike

    def for_core(self, weights: list[torch.Tensor] | None) -> "_core._Call":
        return self.name, self.rules, self.guard, weights, self.stream


class Keepers(NamedTuple):
    """What outlasts a core."""

    names: NameKeeper
    followers: Followers

    @classmethod
    def new(cls) -> "Keepers":
        return cls(NameKeeper(), Followers())


class CoreSync:
    """The core, and which of its records stands for which parameter."""

    def __init__(
        self,
        rules: Rules,
        state: State,
        guard: dict[str, Any],
        ranks: Ranks,
        keepers: Keepers,
    ) -> None:
        self.ranks, (self.name_keeper, self.followers) = ranks, keepers
        self._allocator, self._lent = Allocator(), LentState()
        self.stepped = self._warned_frozen = self._used = False
        self._on_meshes: MeshGradients | None = None
        self._marked: list[torch.Tensor] = []
        self.name_keeper.realign([group for _, group in rules])
        with refusing(ranks.comm):
            members = members_of(rules, state, ranks, Members(), False)
            specs = specs_of(members, rules, state, ranks.zero, {})
        if ranks.comm and not ranks.zero:
            # The constructor has compared the rest. From then on the guard does, and only warns.
            specs = [((name, _without_rates(group)), params) for (name, group), params in specs]
            guard = {"track_norms": guard["track_norms"]}
        comm = ranks.comm._core if ranks.comm else None
        # A stage that trains nothing still takes part in the guard, on the others' kind of device.
        device = device_of(members.names()) if comm else torch.device("cpu")
        idle = str(device) if device.type == "cuda" else "cpu"
        if comm:
            torch.cuda.empty_cache()
        self.core = self._with_memory(
            lambda: _core.Optimizer(specs, guard, (comm, ranks.zero, idle), self._allocator, None)
        )
        self._take(members, rules, state)
        _warnings.warn_at_end(self, self.core, ranks)
        if ranks.comm and ranks.zero:
            shaped = {
                name: param
                for name, param in self.members.frozen.items()
                if not torch.nn.parameter.is_lazy(param)
            }
            ranks.comm.broadcast(shaped)
            torch.autograd.graph.increment_version([*self.weights, *shaped.values()])

    def rebuild(self, rules: Rules, state: State, expected: bool = False) -> None:
        """Take up `rules` and `state`, or raise and stay as before.

        With `expected`, all ranks make the call, even those that have no change.
        """
        # The core would refuse too, but only after reading options in a way that ends the capture.
        if any(is_capturing(weight.device) for weight in self.weights[:1]):
            raise BadValueError(
                "the parameters, their rules or their state have changed, "
                "expected a step outside the CUDA graph before its capture"
            )
        # With another number of groups, the other ranks are sure to be listening.
        with refusing(self.ranks.comm if expected or len(rules) != len(self._structure) else None):
            self._formats.check(rules)
            self.name_keeper.realign([group for _, group in rules])
            members = members_of(rules, state, self.ranks, self.members, self._used)
            specs = specs_of(members, rules, state, self.ranks.zero, self.intervals())
        self._with_memory(lambda: self.core.regroup(specs, expected, None))
        for weight in set(self.weights).difference(members.names()):
            state.pop(weight, None)
        self._take(members, rules, state)

    def take_groups(self, rules: Rules, state: State) -> None:
        self.rebuild(rules, state)

    def has_changed(self, rules: Rules, state: State) -> bool:
        """Whether the trained parameters or their rules have, which other ranks must hear of."""
        return self._outline != self._outline_of(rules, state) or not self.core.fits(
            "Optimizer", rules
        )

    def catch_up(self, rules: Rules, state: State) -> None:
        """Rebuild if anything but the weights' memory has changed."""
        if self._structure == structure_of(rules) and self._fresh(rules, state):
            return
        self.rebuild(rules, state)
        for name, param in self.members.frozen.items():
            if param.grad is not None and not self._warned_frozen:
                self._warned_frozen = True
                _warnings.warn(
                    f"shardstep leaves {json.dumps(name)} alone: "
                    "it has a gradient, but requires_grad is False"
                )

    def step(self, call: Call, skip: bool | TensorLike) -> None:
        self.followers.warn_of_writes()
        self._enlist_groups(call)
        alone = self.ranks.comm is None and self._structure == structure_of(call.rules)
        gradients = list(map(_grad, self.weights)) if alone else []
        if not alone or not self.core.step_early(
            call.for_core(None),
            gradients,
            skip,
            self.weights,
            lambda: self._fresh(call.rules, call.state),
        ):
            self._run(
                call,
                lambda shown: self.core.step(
                    shown, self._read(gradients, not self.core.window_open()), skip
                ),
            )
        if self._marked is not self.weights:
            self._marked = self.weights
            mark_trained(self.weights)
        self.stepped = self._used = True
        torch.autograd.graph.increment_version(self.weights)
        self._protect(gradients if isinstance(skip, bool) else [*gradients, skip], call)
        if self.core.in_graph():
            self._lent.used_in_graph(call.state)
        _warnings.deliver_warnings(self.core)

    def accumulate(self, call: Call, count: int | TensorLike) -> None:
        gradients: Gradients = []
        self._enlist_groups(call)
        self._run(
            call, lambda shown: self.core.accumulate(shown, self._read(gradients, True), count)
        )
        self.stepped = True
        self._protect([*gradients, count], call)
        for weight in self.weights:
            weight.grad = None

    def refresh(self, call: Call) -> None:
        """Catch up with all that has changed, as a step would."""
        self._run(call, self.core.refresh)

    def intervals(self) -> dict[torch.Tensor, Interval]:
        """Return the elements that each parameter's state covers, where ZeRO has cut it."""
        found = {param: self.core.state_interval(name) for param, name in self.names.items()}
        return {param: each for param, each in found.items() if each and spec_of(param) is None}

    def keep(self, param: torch.Tensor, state: State, interval: Interval | None) -> None:
        """Hand the core the state that was loaded for a parameter which it does not train."""
        self.core.keep(self.names[param], tensors_of(state.get(param, {})), interval)

    def loaded(self, rules: Rules, state: State) -> None:
        self._used = True
        self.followers.loaded()
        self._publish(rules, state)

    def _publish(self, rules: Rules, state: State) -> None:
        """Hand the core's state to `state`, so that replacing a tensor there frees it."""
        for name, weight in self.members.trained.items():
            entry, own = state.setdefault(weight, {}), self.core.state(name)
            for key in STATE_KEYS:
                if key in own:
                    entry[key] = self._allocator.tensor_over(own[key], entry.get(key))
                else:
                    entry.pop(key, None)
        self.core.let_go_of_state()
        self._lent.renew(self.weights, state)
        self._formats = Formats(rules, self.weights)
        self._fingerprint = fingerprint_of(rules, state)
        # These keep the fingerprint's addresses from going to other objects.
        idle = map(state.__getitem__, state.keys() - set(self.weights))
        self._held = [list(entry.values()) for entry in idle if isinstance(entry, dict)]
        self._structure = structure_of(rules)

    def _take(self, members: Members, rules: Rules, state: State) -> None:
        self.members, self.names = members, members.names()
        self.weights = list(members.trained.values())
        self._followed = [weight for weight in self.weights if weight.requires_grad]
        wrapped = any(map(is_dtensor, self.weights))
        self._on_meshes = MeshGradients(members.trained, self._on_meshes) if wrapped else None
        self._outline = self._outline_of(rules, state)
        self._has_plain = any(map(is_plain, members.frozen.values()))
        self._publish(rules, state)

    def _outline_of(self, rules: Rules, state: State) -> list[object]:
        listed = listed_once([group for _, group in rules]) if self.ranks.comm else {}
        return [
            (name, group, id(param), param.dtype, param.shape, param.device.type)
            for name, (param, group) in listed.items()
            if is_trained(param, state)
        ]

    def _enlist_groups(self, call: Call) -> None:
        """On several ranks, train all of a group's plain tensors once one of them is trained.

        Another rank may be the only one with a gradient. The ranks compare in their first step.
        """
        if (comm := self.ranks.comm) is None or (self.stepped and not self._has_plain):
            return
        listed = listed_once([group for _, group in call.rules])
        plain = {name: place for name, place in listed.items() if is_plain(place[0])}
        used = {name for name, (param, _) in plain.items() if is_trained(param, call.state)}
        if not self.stepped:
            told = comm._core.share(call.name, json.dumps(sorted(used)))
            used = set().union(*map(json.loads, set(told)))
        groups = {group for name, (_, group) in plain.items() if name in used}
        for param, group in plain.values():
            if group in groups and not call.state.get(param):
                enlist(param, call.state)
        if used and not self.stepped:
            self.rebuild(call.rules, call.state, expected=True)

    def _with_memory(self, call: Callable[[], T]) -> T:
        """Call again with torch's cache emptied if the core's own tables find no room."""
        try:
            return call()
        except _core.OutOfMemoryError:
            if self.ranks.comm:  # The other ranks would not call again.
                raise
            torch.cuda.empty_cache()
        return call()

    def _run(self, call: Call, method: Callable[["_core._Call"], bool]) -> None:
        """Catch up with whatever has changed, and call a method of the core's."""

        def attempt() -> bool:
            return method(
                call.for_core([*map(local, self.weights)] if self._on_meshes else self.weights)
            )

        self.catch_up(call.rules, call.state)
        if not self._with_memory(attempt):
            self.rebuild(call.rules, call.state)
            if not self._with_memory(attempt):
                raise BadValueError(f"{call.name}: a weight changed its shape, dtype or device")

    def _read(self, gradients: Gradients, reduce: bool) -> Gradients:
        meshes = self._on_meshes
        gradients[:] = meshes.read(self.core, reduce) if meshes else map(_grad, self.weights)
        return gradients

    def _fresh(self, rules: Rules, state: State) -> bool:
        """Whether the lists of parameters, the state's memory and what is frozen are as built."""
        return (
            fingerprint_of(rules, state) == self._fingerprint
            and all(map(_requires_grad, self._followed))
            and not any(
                is_trained(param, state) or not (self._warned_frozen or param.grad is None)
                for param in self.members.frozen.values()
                if param.requires_grad or param.grad is not None
            )
        )

    def _protect(self, read: list[Any], call: Call) -> None:
        """Stop torch from reusing memory that the last call uses on a side stream."""
        if (in_use := self.core.take_in_use()) is None:
            return
        if call.stream is not None:
            _keepalive.keep(in_use, read, self._lent.storages(call.state))
            return
        for own in map(local, self.weights[:1]):
            self._lent.used_on(torch.cuda.current_stream(own.device), call.state)
        for tensor in read:
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                record_use(tensor, torch.cuda.current_stream(tensor.device))


def _without_rates(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _core.RATE_KEYS}


def structure_of(rules: Rules) -> list[tuple[object, ...]]:
    """The options that decide which entries the state has, and their shapes."""
    return [(name, state_options(group), line_options(group)) for name, group in rules]


def fingerprint_of(rules: Rules, state: State, by_memory: bool = True) -> bytes:
    return _core.fingerprint([group["params"] for _, group in rules], state, _KEYS, by_memory)
