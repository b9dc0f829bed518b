"""Keeps the core in step with a torch optimizer's `param_groups` and `state`.

torch lets users change both at any time, so every step first asks whether they have. Until the
first step, save or load, the core has only the groups and the guard, and no rank waits for another.

On one rank, `step_early` starts the measuring kernel before the weights and the state's addresses
are checked. That hides the checks, which are 6% of a GPT-2 step on an H100.
"""

import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch

from ... import _core, _keepalive, _warnings
from ..._arguments import offload_number
from ..._communicator import Communicator, refusing
from ..._core import BadValueError
from ..._rules import Rules, without_rates
from ..._state.record import Interval
from ..._state.slots import SLOTS, STEP
from ..._types import Offload, StreamLike, TensorLike
from .._communicator import Comm, device_of
from .._compat import local, spec_of
from .._dtensor import is_dtensor
from .._model import mark_trained
from .._names import NameKeeper, listed_once
from .early_state import EarlyState
from .entries import State, enlist, is_blank, is_plain, is_trained
from .gradients import Gradients, MeshGradients
from .members import Members, members_of, params_of, specs_of
from .memory import LentState, is_capturing, outside_capture, record_use
from .ranks import Ranks, choose_ranks, refuse_offloading_all, with_own_nccl

T = TypeVar("T")

_KEYS = frozenset(SLOTS)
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


class CoreSync:
    """The core, and which of its records stands for which parameter."""

    def __init__(self, comm: Comm, offload: Offload) -> None:
        self.ranks, self.name_keeper, self._comm = Ranks(), NameKeeper(), comm
        self.offload = offload
        self.early: EarlyState | None = EarlyState(offload)  # Until the first step.
        self.intervals: dict[torch.Tensor, Interval] = {}  # What each one's state covers in ZeRO.
        self.members, self.weights = Members(), list[torch.Tensor]()
        self.core = _empty_core()
        self.bound = self.has_state = self._stepped = self._warned_frozen = False
        self._may_change_comm = not isinstance(comm, Communicator)
        self._on_meshes: MeshGradients | None = None
        self._marked: list[torch.Tensor] = []

    def rehearse(self, call: Call) -> None:
        """Check all that can be checked before `bind`. Collective, if there are ranks already."""
        self.ranks = self._choose(call.rules)
        with refusing(comm := self.ranks.comm):
            specs = self._specs(call.rules, call.state, False)[1]
        _core.rehearse(specs, call.guard, comm._core if comm else None)
        self.show_groups(call.rules)
        if self.early:
            self.early.catch_up(call.rules, call.state)

    def show_groups(self, rules: Rules) -> None:
        """Before `bind`, give the core the groups without their parameters."""
        self.core.regroup([(rule, []) for rule in rules], False, None)

    def is_alone(self, rules: Rules) -> bool:
        """Whether `bind` would involve no other rank, and the parameters have memory."""
        params = params_of(rules).values()
        return self._comm is None and not any(spec_of(it) or it.is_meta for it in params)

    def let_go_if_replaced(self, rules: Rules, state: State) -> None:
        """Undo `bind` if the parameters have been replaced since, and there has been no step."""
        early = self.early if self.bound and not self.core.window_open() else None
        if early and early.has_replacements(rules, state):
            bound, self.core = self.core, _empty_core()
            self.core.take_over(bound)
            self.bound, self.members, self.weights = False, Members(), []
            self.show_groups(rules)

    def bind(self, call: Call) -> None:
        """Give the core the parameters, unless it has them. Collective if so."""
        self.let_go_if_replaced(call.rules, call.state)
        if self.bound or not self.early:
            return
        params = params_of(call.rules)
        with outside_capture(device_of(params.values())):
            ranks = self._choose(call.rules)
            with refusing(ranks.comm):
                if self.has_state:
                    self.core.refresh(call.for_core(None))  # It refuses another format.
                self.early.catch_up(call.rules, call.state)
                for name, param in params.items():
                    if param.is_meta and is_trained(param, call.state):
                        raise BadValueError(
                            f"{call.name}: weight {json.dumps(name)} is on the meta device; give "
                            "the optimizer the parameters of the materialised model"
                        )
            own_nccl = self._may_change_comm and not ranks.from_mesh
            self.start(call, with_own_nccl(ranks, params) if own_nccl else ranks)

    def start(self, call: Call, ranks: Ranks) -> None:
        """Collective. Make the core for these ranks."""
        self.ranks, guard, self._lent = ranks, call.guard, LentState()
        with refusing(ranks.comm):
            members, specs = self._specs(call.rules, call.state, True)
        if ranks.comm and not ranks.zero:
            # The constructor has compared the rest. From then on the guard does, and only warns.
            specs = [((name, without_rates(group)), params) for (name, group), params in specs]
            guard = {"track_norms": guard["track_norms"]}
        # A stage that trains nothing still takes part in the guard, on the others' kind of device.
        device = device_of((members.trained | members.frozen).values())
        idle = str(device) if ranks.comm and device.type == "cuda" else "cpu"
        if ranks.comm:
            torch.cuda.empty_cache()
        given = (
            ranks.comm._core if ranks.comm else None,
            ranks.zero,
            idle,
            offload_number(self.offload),
        )
        core = self._with_memory(
            lambda: _core.Optimizer(specs, guard, given, self._lent.allocator, None)
        )
        core.take_over(self.core)
        self.core, self.bound = core, True
        self._take(members, call.rules, call.state)
        _warnings.warn_at_end(self._lent, core, ranks)
        if ranks.comm and ranks.zero:
            shaped = {
                k: it for k, it in members.frozen.items() if not torch.nn.parameter.is_lazy(it)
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
        with refusing(self.ranks.comm if expected or len(rules) != self._group_count else None):
            members, specs = self._specs(rules, state, True)
        self._with_memory(lambda: self.core.regroup(specs, expected, None))
        listed = members.names()
        for gone in (weight for weight in self.weights if id(weight) not in listed):
            # Without a step count, one rank's part may be blank while another's is not.
            entry = state.get(gone, {})
            if (self.ranks.comm is None or STEP in entry or not self.has_state) and is_blank(entry):
                state.pop(gone, None)
        self._take(members, rules, state)

    def settle(self) -> None:
        """Before the host reads the state. Offloaded state has no stream to order that."""
        if self.offload:
            self.core.wait()

    def has_changed(self, rules: Rules, state: State) -> bool:
        """Whether the trained parameters or their rules have, which other ranks must hear of."""
        return self._outline != self._outline_of(rules, state) or not self.core.fits(
            "Optimizer", rules
        )

    def catch_up(self, rules: Rules, state: State) -> None:
        """Rebuild if the parameters or their state have changed."""
        if self._fresh(rules, state):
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
        self._enlist_groups(call)
        alone = self.ranks.comm is None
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
        self.early, self._stepped, self.has_state = None, True, True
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
        self.early, self._stepped = None, True
        self._protect([*gradients, count], call)
        for weight in self.weights:
            weight.grad = None

    def refresh(self, call: Call) -> None:
        """Catch up with all that has changed, as a step would."""
        self._run(call, self.core.refresh)

    def publish(self, rules: Rules, state: State, loading: bool = False) -> None:
        """Hand the core's state to `state`, so that replacing a tensor there frees it."""
        self._lent.publish(self.core, self.weights, state, loading)
        if self.ranks.zero:
            self.intervals = {param: it for param, it in self.intervals.items() if param in state}
            for name, weight in self.members.trained.items():
                self.intervals[weight] = self.core.state_interval(name) or (0, weight.numel())
        self._fingerprint = _fingerprint_of(rules, state)

    def _choose(self, rules: Rules) -> Ranks:
        with refusing(self._comm):
            ranks = choose_ranks(params_of(rules), False, self._comm)
            if self.offload == "all" and ranks.comm:
                refuse_offloading_all("Optimizer", "a comm or a mesh")
        if self._comm is not None:
            self._comm = ranks.comm  # This lets torch destroy a process group.
        return ranks

    def _specs(
        self, rules: Rules, state: State, with_state: bool
    ) -> "tuple[Members, list[_core._Group]]":
        self.name_keeper.realign([group for _, group in rules])
        members = members_of(rules, state, self.ranks, self.members)
        return members, specs_of(
            members, rules, state if with_state else {}, self.ranks.zero, self.intervals
        )

    def _take(self, members: Members, rules: Rules, state: State) -> None:
        self.members, self._group_count = members, len(rules)
        self.weights = list(members.trained.values())
        self._followed = [weight for weight in self.weights if weight.requires_grad]
        wrapped = any(map(is_dtensor, self.weights))
        self._on_meshes = MeshGradients(members.trained, self._on_meshes) if wrapped else None
        self._outline = self._outline_of(rules, state)
        self._has_plain = any(map(is_plain, members.frozen.values()))
        self.publish(rules, state)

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
        if (comm := self.ranks.comm) is None or (self._stepped and not self._has_plain):
            return
        listed = listed_once([group for _, group in call.rules])
        plain = {name: place for name, place in listed.items() if is_plain(place[0])}
        used = {name for name, (param, _) in plain.items() if is_trained(param, call.state)}
        if not self._stepped:
            told = comm._core.share(call.name, json.dumps(sorted(used)))
            used = set().union(*map(json.loads, set(told)))
        groups = {group for name, (_, group) in plain.items() if name in used}
        for param, group in plain.values():
            if group in groups and not call.state.get(param):
                enlist(param, call.state)
        if used and not self._stepped:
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
            _fingerprint_of(rules, state) == self._fingerprint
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


def _empty_core() -> _core.Optimizer:
    return _core.Optimizer([], {}, (None, False, "cpu", 0), None, None)


def _fingerprint_of(rules: Rules, state: State) -> int:
    return _core.fingerprint([group["params"] for _, group in rules], state, _KEYS)
