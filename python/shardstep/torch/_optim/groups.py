"""A torch optimizer's `param_groups`: adding one, and reading their rules."""

import weakref
from typing import Any, ClassVar

import torch

from ... import _core
from ..._communicator import refusing
from ..._core import BadValueError
from ..._guarded import Guarded
from ..._positions import by_position
from ..._rules import FORMAT_OPTIONS, RULES, Rules, options_of, plain_options
from ..._state.migrate import drop_defaults
from ..._types import StreamLike
from .._names import given_names
from .._routing.groups import Routing
from .core_sync import Call, CoreSync
from .entries import State

# Keys of other libraries' groups, which torch would ignore, and what does their work here.
_OUR_SPELLING = {
    "use_muon": '"algorithm": "muon" or "adamw"',
    "beta1": "betas",
    "beta2": "betas, or normuon_beta under Muon",
    "muon_beta2": "normuon_beta",
    "cautious_wd": "cautious_decay",
    "mu": "momentum",
    "epsilon": "eps",
    "adjust_lr": "adjust_lr_fn",
    "split_sizes": "split",
    "flatten": 'matrices="flatten"',
    **{f"adamw_{key}": 'a group with "algorithm": "adamw"' for key in ("lr", "betas", "eps", "wd")},
}


class GroupedOptimizer(Guarded, torch.optim.Optimizer):
    # The first is that of a group which names none.
    _algorithms: ClassVar[tuple[str, ...]]
    _by_id: dict[int, object] | None = None  # The parameters, while the constructor adds groups.
    # The names of the parameters that `for_model` listed while they were frozen.
    _frozen_at_first: frozenset[str] = frozenset()
    _routed: "weakref.ref[torch.nn.Module] | None" = None  # The model that it was given.
    _scale_seen = False
    _sync: CoreSync

    @property  # type: ignore[override]
    def state(self) -> State:
        """Each parameter's state. Before the first step, this is what allocates it.

        Under `offload` it waits for the last step.
        """
        if sync := getattr(self, "_sync", None):
            with self._lock:
                sync.settle()
                if sync.early and not sync.bound:
                    sync.early.fill(self._rules(), self._state)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        vars(self)["state"] = state

    @property
    def _state(self) -> State:
        state: State = vars(self)["state"]
        return state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as torch does. A parameter that is already listed stays where it is.

        The exception is one that `for_model` listed while it was frozen, and has not trained since.
        """
        built = hasattr(self, "_sync")
        with self._lock, _core.HeldInterrupt():
            count = len(self.param_groups)
            before = [(group, dict(group)) for group in self.param_groups if self._frozen_at_first]
            try:
                with refusing(self._sync.ranks.comm if built else None):
                    self._prepare(param_group)
                    self._add(param_group)
                    rules = self._rules() if built else []
                if built and self._sync.bound:
                    self._sync.rebuild(rules, self._state, expected=True)
                elif built:
                    self._sync.rehearse(self._call("add_param_group"))
            except BaseException:
                self.param_groups[:] = [group for group, _ in before] or self.param_groups[:count]
                for group, items in before:
                    group.update(items)
                raise

    def _prepare(self, group: dict[str, Any]) -> None:
        if isinstance(group, dict) and not isinstance(group.get("params", set()), set):
            self._drop_repeats(group)
            group.update(plain_options(group))
            for key in sorted(group.keys() & _OUR_SPELLING.keys()):
                raise BadValueError(
                    f"add_param_group: a group has {key}, which would be ignored; "
                    f"here that is {_OUR_SPELLING[key]}"
                )
            if misplaced := sorted(group.keys() & {*self._guard(), "offload"}):
                raise BadValueError(
                    f"add_param_group: a group has {misplaced[0]}, which is the whole optimizer's; "
                    "give it to the constructor"
                )

    def _add(self, group: dict[str, Any]) -> None:
        """Append a group, filled in with the defaults of its own algorithm."""
        foreign = set[str]()
        if isinstance(group, dict) and group.get("algorithm") in self._algorithms[1:]:
            shared = {key: self.defaults[key] for key in FORMAT_OPTIONS if key in self.defaults}
            if group.get("amsgrad"):  # It needs float32 moments.
                shared.pop("moments", None)
            group.update({**options_of(RULES[group["algorithm"]]()), **shared, **group})
            foreign = self.defaults.keys() - group.keys()
        # torch would search every earlier group for repeats, and they have been dropped.
        groups = self.param_groups
        self.param_groups = groups[:1]
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        for key in foreign:
            del group[key]
        drop_defaults(group)
        groups.append(group)

    def _drop_repeats(self, group: dict[str, Any]) -> None:
        given = group["params"]
        items = [given] if isinstance(given, torch.Tensor) else list(given)
        if (listed := self._by_id) is None:
            self._release({id(item[1] if isinstance(item, tuple) else item) for item in items})
            listed = {id(param): param for each in self.param_groups for param in each["params"]}
        kept = []
        for position, item in enumerate(items):
            param = item[1] if isinstance(item, tuple) else item
            if id(param) not in listed:
                listed[id(param)] = param
                kept.append(position)
        group["params"] = [items[position] for position in kept]

        # torch wants names in every group or in none.
        named = [isinstance(item, tuple) for item in items]
        if len(group.get("param_names", ())) == len(items) > 0:
            group["param_names"] = [group["param_names"][position] for position in kept]
        elif any(named) or (self.param_groups and "param_names" in self.param_groups[0]):
            group["param_names"] = [
                by_position(len(self.param_groups), i) for i in range(len(kept))
            ]

    def _release(self, ids: set[int]) -> None:
        """Take those that have been frozen since `for_model` out of their groups."""
        for group, names in zip([*self.param_groups], given_names(self.param_groups), strict=True):
            kept = [
                position
                for position, (name, param) in enumerate(zip(names, group["params"], strict=True))
                if id(param) not in ids
                or name not in self._frozen_at_first
                or self._state.get(param)
            ]
            if len(kept) < len(names):
                for key in "params", "param_names":
                    group[key] = [group[key][position] for position in kept]
                self.param_groups[:] = [it for it in self.param_groups if kept or it is not group]

    def _routing(self) -> Routing:
        return Routing(self._routed, self._rules())

    def _rules(self) -> Rules:
        rules = []
        for index, group in enumerate(self.param_groups):
            algorithm = group.get("algorithm", self._algorithms[0])
            if algorithm not in self._algorithms:
                raise BadValueError(
                    f"{type(self).__name__}: group {index}: algorithm is {algorithm!r}, "
                    f"expected {' or '.join(map(repr, self._algorithms))}"
                )
            rules.append((algorithm, group))
        return rules

    def _call(self, name: str, stream: StreamLike = None) -> Call:
        return Call(name, self._rules(), self._state, self._guard(), stream)

    def _handle(self) -> _core.Optimizer:
        return self._sync.core
