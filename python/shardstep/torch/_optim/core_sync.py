"""Keeps the core in step with a torch optimizer's `param_groups` and `state`.

torch lets users change both at any time, so every step first asks whether they have.
"""

import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.utils.dlpack import from_dlpack

from ... import _core, _keepalive, _warnings
from ..._communicator import refusing
from ..._core import BadValueError
from ..._types import StreamLike, TensorLike
from .._dtensor import is_dtensor, local, local_gradient, part_of
from .live import live_view, same_memory
from .members import STATE_KEYS, Members, Memory, Rules, State, is_blank, is_trained, members_of
from .ranks import Ranks

T = TypeVar("T")
Gradients = list[torch.Tensor | None]

_grad = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class CoreSync:
    """The core, with what it was built from. Frozen parameters are left out of it."""

    def __init__(self, rules: Rules, state: State, guard: dict[str, Any], ranks: Ranks) -> None:
        self.ranks = ranks
        self.memory = Memory()
        self._warned_frozen = False
        self._moves: list[None] = []
        with refusing(ranks.comm):
            members = members_of(rules, state, ranks, self.memory)
        comm, replicas = (each._core if each else None for each in (ranks.comm, ranks.replicas))
        if comm:
            torch.cuda.empty_cache()
        self.core = self._with_memory(
            lambda: _core.Optimizer(members.specs, guard, (comm, ranks.zero, replicas), False, None)
        )
        self._take(members, rules, state)
        _warnings.warn_at_end(self, self.core, ranks)
        if ranks.comm and ranks.zero:
            shaped = {
                name: param
                for name, param in self._frozen.items()
                if not torch.nn.parameter.is_lazy(param)
            }
            ranks.comm.broadcast(shaped)
            torch.autograd.graph.increment_version([*self.weights, *shaped.values()])

    def rebuild(self, rules: Rules, state: State) -> None:
        """Take up `rules` and `state`, or raise and stay as before."""
        # The core would refuse too, but only after reading options in a way that ends the capture.
        if (
            any(weight.is_cuda for weight in self.weights[:1])
            and torch.cuda.is_current_stream_capturing()
        ):
            raise BadValueError(
                "the parameters, their rules or their state have changed, "
                "expected a step outside the CUDA graph before its capture"
            )
        members = members_of(rules, state, self.ranks, self.memory)
        self._with_memory(lambda: self.core.regroup(members.specs, None))
        for weight in set(self.weights) - {*members.trained.values(), *members.frozen.values()}:
            if is_blank(state.get(weight, {})):
                state.pop(weight, None)
        self._take(members, rules, state)

    def catch_up(self, rules: Rules, state: State) -> None:
        """Rebuild if anything but the weights' memory has changed."""
        if self._structure == _structure_of(rules) and self._fresh(rules, state):
            return
        self.rebuild(rules, state)
        for name, param in self._frozen.items():
            if param.grad is not None and not self._warned_frozen:
                self._warned_frozen = True
                _warnings.warn(
                    f"shardstep leaves {json.dumps(name)} alone: "
                    "it has a gradient, but requires_grad is False"
                )

    def step(
        self, rules: Rules, state: State, guard: dict[str, Any], skip: bool, stream: StreamLike
    ) -> None:
        alone = self.ranks.comm is None and self._structure == _structure_of(rules)
        gradients = list(map(_grad, self.weights)) if alone else []
        if not alone or not self.core.step_early(
            rules, guard, gradients, self.weights, skip, stream, lambda: self._fresh(rules, state)
        ):
            gradients = self._with_care(
                rules, state, lambda g, w: self.core.step(rules, guard, g, w, skip, stream)
            )
        torch.autograd.graph.increment_version(self.weights)
        self._protect(gradients, stream)
        _warnings.deliver_warnings(self.core)

    def accumulate(
        self,
        rules: Rules,
        state: State,
        guard: dict[str, Any],
        count: int | TensorLike,
        stream: StreamLike,
    ) -> None:
        gradients = self._with_care(
            rules,
            state,
            lambda g, w: self.core.accumulate(rules, guard, g, w, count, stream),
        )
        self._protect([*gradients, count], stream)
        for weight in self.weights:
            weight.grad = None

    def refresh(
        self, call: str, rules: Rules, state: State, guard: dict[str, Any], stream: StreamLike
    ) -> None:
        """Catch up with all that has changed, as a step would."""
        self._with_care(
            rules, state, lambda _, w: self.core.refresh(call, rules, guard, w, stream), False
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def dynamic_scale(self) -> torch.Tensor:
        return from_dlpack(self.core.dynamic_scale_view())

    def publish(self, rules: Rules, state: State) -> None:
        """Show the core's state in `state`."""
        for name, weight in self.trained.items():
            entry, own = state.setdefault(weight, {}), self.core.state(name)
            for key in STATE_KEYS:
                if key in own:
                    entry[key] = live_view(own[key], entry.get(key), self._moves)
                else:
                    entry.pop(key, None)
        self._moves.clear()
        self._seen = _core.snapshot(state, *[group["params"] for _, group in rules])
        self._essentials = _essentials(rules, state)
        self._structure = _structure_of(rules)

    def exported(self, state: State) -> State:
        """Return the core's tensors that `state` still shows, with torch storages of their own."""
        result: State = {}
        for name, weight in self.trained.items():
            views = {key: from_dlpack(value) for key, value in self.core.state(name).items()}
            shown = state.get(weight, {})
            result[weight] = {
                key: view for key, view in views.items() if same_memory(shown.get(key), view)
            }
        return result

    def _take(self, members: Members, rules: Rules, state: State) -> None:
        self.trained, self._frozen = members.trained, members.frozen
        self.weights = list(members.trained.values())
        self._followed = [weight for weight in self.weights if weight.requires_grad]
        self._wrapped = any(map(is_dtensor, self.weights))
        for name, weight in members.trained.items():
            if self.ranks.zero or part_of(name, weight):
                self.memory.intervals[weight] = self.core.interval(name)
            if self.ranks.zero:
                self.memory.names[weight] = name
        self.publish(rules, state)

    def _with_memory(self, call: Callable[[], T]) -> T:
        """Call again with torch's cache emptied if memory runs out: the core cannot draw on it."""
        try:
            return call()
        except _core.OutOfMemoryError:
            if self.ranks.comm:  # The other ranks would not call again.
                raise
            torch.cuda.empty_cache()
        return call()

    def _with_care(
        self,
        rules: Rules,
        state: State,
        call: Callable[[Gradients, list[torch.Tensor]], bool],
        reads_gradients: bool = True,
    ) -> Gradients:
        """Catch up with whatever has changed, make the call, and return its gradients."""
        gradients: Gradients = []

        def attempt() -> bool:
            if not self._wrapped:
                gradients[:] = map(_grad, self.weights)
                return call(gradients, self.weights)
            if reads_gradients:
                gradients[:] = map(local_gradient, self.trained, self.weights)
            return call(gradients, list(map(local, self.weights)))

        self.catch_up(rules, state)
        if not self._with_memory(attempt):
            self.rebuild(rules, state)
            if not self._with_memory(attempt):
                raise BadValueError(
                    "step: a weight changed its shape, dtype or device during the call"
                )
        return gradients

    def _fresh(self, rules: Rules, state: State) -> bool:
        """Whether the lists of parameters, the state's entries and what is frozen are as built."""
        lists = [group["params"] for _, group in rules]
        if not _core.unchanged(self._seen, state, *lists):
            if list(map(id, _essentials(rules, state))) != list(map(id, self._essentials)):
                return False
            self._seen = _core.snapshot(state, *lists)
        return (
            not self._moves
            and all(map(_requires_grad, self._followed))
            and not any(
                is_trained(param, state, self.ranks)
                or not (self._warned_frozen or param.grad is None)
                for param in self._frozen.values()
                if param.requires_grad or param.grad is not None
            )
        )

    def _protect(self, read: list[Any], stream: StreamLike) -> None:
        """Stop torch from reusing memory that the last call reads on a side stream."""
        if (in_use := self.core.take_in_use()) is None:
            return
        if stream is not None:
            _keepalive.keep(in_use, read)
            return
        current = torch.cuda.current_stream(self.weights[0].device)
        for tensor in read:
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                tensor.record_stream(current)


def _structure_of(rules: Rules) -> list[tuple[str, bool]]:
    """The options that decide which entries the state has."""
    return [(algorithm, bool(group.get("amsgrad"))) for algorithm, group in rules]


def _essentials(rules: Rules, state: State) -> list[object]:
    """The parameters and our entries in their state, without what others keep there."""
    found: list[object] = []
    for _, group in rules:
        for param in group["params"]:
            found += group, param, *map(state.get(param, {}).get, STATE_KEYS)
    return found
