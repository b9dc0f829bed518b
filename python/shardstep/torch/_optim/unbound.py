"""A torch optimizer before its first step, when its parameters may yet be replaced or sharded.

It has no ranks to wait for and holds no parameter. State that is asked for is torch's own zeros,
which the core later takes over.
"""

import json
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import _core
from ..._communicator import Communicator, refusing
from ..._core import BadValueError
from ..._rules import ELEMENT_KEYS, MASTER_DTYPES, STATE_KEYS, STEP, VARIANCE, tail_of
from .._communicator import Comm
from .._compat import local, spec_of
from .._dtensor import part_of, region_of, shape_of
from .._names import listed_once
from .core_sync import Call, CoreSync, Keepers, fingerprint_of, structure_of
from .formats import Formats
from .lazy_zeros import LazyZeros, blank
from .members import (
    Interval,
    Members,
    Rules,
    State,
    drop_other_lines,
    flat,
    is_blank,
    is_trained,
    lines_for,
    members_of,
    params_of,
    slots_for,
    specs_of,
)
from .ranks import Ranks, choose_ranks, with_own_nccl
from .state_dict import cut


class _Slots(NamedTuple):
    dtypes: dict[str, str]
    lines: tuple[int, ...] | None

    def shape(self, key: str, elements: tuple[int, ...]) -> tuple[int, ...]:
        return self.lines if key == VARIANCE and self.lines else (*elements, *tail_of(key))


@dataclass
class _Promise:
    """A parameter's entry in the state dicts that were taken before it had state."""

    step: torch.Tensor
    blanks: list[tuple[str, "weakref.ref[LazyZeros]"]] = field(default_factory=list)


class Unbound:
    def __init__(self, guard: dict[str, Any], comm: Comm) -> None:
        self.ranks, self._keepers = Ranks(), Keepers.new()
        self.name_keeper, self.followers = self._keepers.names, self._keepers.followers
        self.weights: list[torch.Tensor] = []  # Those that have state to load into.
        self._guard, self._comm = guard, comm
        self._may_change_comm = not isinstance(comm, Communicator)
        self._filled: object = None
        self._formats = Formats()
        self._places: dict[int, tuple[int, int, int]] = {}  # By id: group, position, group's size.
        self._promises: Any = WeakIdKeyDictionary()
        self.core: _core.Optimizer  # It has no parameters, and keeps the guard's counters.

    def start(self, rules: Rules, state: State) -> None:
        self.rebuild(rules, state)
        self.core = _core.Optimizer([], self._guard, (None, False, "cpu"), None, None)

    def rebuild(self, rules: Rules, state: State, expected: bool = True) -> None:
        """Check all that can be checked now. Collective, if there are ranks already."""
        self.ranks = self._choose(rules)
        self._rehearse(rules, state, self.ranks.comm)

    def take_groups(self, rules: Rules, state: State) -> None:
        """The same for loaded options, without the other ranks."""
        if self.ranks.comm or any(spec_of(p) for _, group in rules for p in group["params"]):
            _core.rehearse([(rule, []) for rule in rules], self._guard, None)
        else:
            self._rehearse(rules, {}, None)

    def bind(self, call: Call) -> CoreSync:
        """Collective."""
        ranks = self._choose(call.rules)
        params = params_of(call.rules)
        with refusing(ranks.comm):
            self.catch_up(call.rules, call.state)
            for name, param in params.items():
                if param.is_meta and is_trained(param, call.state):
                    raise BadValueError(
                        f"{call.name}: weight {json.dumps(name)} is on the meta device; give the "
                        "optimizer the parameters that the model has once it is materialised"
                    )
            self.fill(call.rules, call.state, promised_only=True)
            self.remember(call.rules)
        if self._may_change_comm and not ranks.from_mesh:
            ranks = with_own_nccl(ranks, params)
        sync = CoreSync(call.rules, call.state, call.guard, ranks, self._keepers)
        _copy_counters(self.core, sync.core)
        return sync

    def is_alone(self, rules: Rules) -> bool:
        """Whether `bind` would involve no other rank."""
        return self._comm is None and not any(map(spec_of, params_of(rules).values()))

    def unbind(self, sync: CoreSync) -> None:
        """Go on from a core that has loaded or saved, but not stepped."""
        _copy_counters(sync.core, self.core)

    def remember(self, rules: Rules) -> None:
        """Note where the parameters are, so that state can follow to any that replace them."""
        self._places = {
            id(param): (index, position, len(group["params"]))
            for index, (_, group) in enumerate(rules)
            for position, param in enumerate(group["params"])
        }

    def has_replacements(self, rules: Rules, state: State) -> bool:
        return any(new is not None for _, new in self._unlisted(rules, state))

    def catch_up(self, rules: Rules, state: State) -> None:
        """Hand state on to the parameters that have replaced its own, and drop what is unfit."""
        self._formats.check(rules)
        for old, new in self._unlisted(rules, state):
            if is_blank(state[old]) and state[old].keys() <= set(STATE_KEYS):
                del state[old]
            elif new is not None:
                regions = region_of("", old), region_of("", new)
                state[new] = {
                    key: cut("a parameter that was replaced", key, value, new, *regions).clone()
                    if key in ELEMENT_KEYS
                    else value
                    for key, value in state.pop(old).items()
                }
        for param, entry in state.items():
            own = local(param)
            arrays = (flat(k, local(entry[k])) for k in ELEMENT_KEYS if k in entry)
            unfit = any((len(a), a.device) != (own.numel(), own.device) for a in arrays)
            if unfit and is_blank(entry):
                for key in STATE_KEYS:
                    entry.pop(key, None)

    def fill(self, rules: Rules, state: State, promised_only: bool = False) -> None:
        """Give the trained parameters every entry that they lack."""
        if self._filled == (fingerprint_of(rules, state, False), structure_of(rules)):
            return
        self.catch_up(rules, state)
        for param, slots in self._slots(rules, state):
            if not promised_only or param in self._promises:
                self._fill_entry(param, slots, state)
        self.remember(rules)
        if not promised_only:
            self._filled = fingerprint_of(rules, state, False), structure_of(rules)

    def entries(self, rules: Rules, state: State) -> State:
        """Return `state` with blanks for what has not been asked for yet."""
        self.catch_up(rules, state)
        shown = dict(state)
        for param, slots in self._slots(rules, state):
            if state.get(param) or spec_of(param) or not param.is_contiguous() or not param.numel():
                shown[param] = self._fill_entry(param, slots, state)
            else:
                shown[param] = self._promise(param, slots, state)
        self.remember(rules)
        return shown

    def prepare_to_load(self, rules: Rules, state: State, entries: State) -> None:
        self.catch_up(rules, state)
        if entries:
            self.fill(rules, state)
        trained = (param for param, _ in self._slots(rules, state))
        self.weights = [param for param in trained if state.get(param) and not param.is_meta]

    def intervals(self) -> dict[torch.Tensor, Interval]:
        return {}

    def loaded(self, rules: Rules, state: State) -> None:
        self._formats, self.weights = Formats(rules, self.weights), []
        self.followers.loaded()
        self.remember(rules)

    def _choose(self, rules: Rules) -> Ranks:
        with refusing(self._comm):
            ranks = choose_ranks(params_of(rules), False, self._comm)
        if self._comm is not None:
            self._comm = ranks.comm  # This lets torch destroy a process group.
        return ranks

    def _rehearse(self, rules: Rules, state: State, comm: Communicator | None) -> None:
        with refusing(comm):
            self.name_keeper.realign([group for _, group in rules])
            members = members_of(rules, state, self.ranks, Members(), False)
            specs = specs_of(members, rules, {}, False, {})
        _core.rehearse(specs, self._guard, comm._core if comm else None)

    def _unlisted(self, rules: Rules, state: State) -> list[tuple[torch.Tensor, Any]]:
        """Return those with state that are in no group, each with its replacement if it has one."""
        listed = {id(param) for _, group in rules for param in group["params"]}
        found = []
        for old in (param for param in state if id(param) not in listed):
            index, position, size = self._places.get(id(old), (len(rules), 0, 0))
            params = rules[index][1]["params"] if index < len(rules) else ()
            new = params[position] if size == len(params) > 0 else None
            fits = new is not None and not state.get(new) and shape_of(new) == shape_of(old)
            found.append((old, new if fits else None))
        return found

    def _slots(self, rules: Rules, state: State) -> list[tuple[torch.Tensor, _Slots]]:
        return [
            (param, _Slots(slots_for(param, *rules[index]), lines_for(name, param, rules[index])))
            for name, (param, index) in listed_once([group for _, group in rules]).items()
            if is_trained(param, state)
        ]

    @torch.inference_mode(False)
    def _fill_entry(self, param: torch.Tensor, slots: _Slots, state: State) -> Any:
        entry, own = state.setdefault(param, {}), local(param).detach()
        promise = self._promises.pop(param, None)
        shape = (own.numel(),) if part_of("", param) else own.shape
        for key in set(STATE_KEYS).difference(slots.dtypes):
            entry.pop(key, None)
        drop_other_lines(entry, slots.lines)
        for key, dtype in slots.dtypes.items():
            if key in entry:
                continue
            if key == STEP:
                made = promise.step if promise else _counter(own)
            else:
                made = torch.zeros(
                    slots.shape(key, shape), dtype=getattr(torch, dtype), device=own.device
                )
            if MASTER_DTYPES.get(key) == "float32":
                made.view(own.shape).copy_(own)
            entry[key] = made
        for key, held in promise.blanks if promise else ():
            if isinstance(waiting := held(), LazyZeros) and key in entry:
                waiting.become(entry[key].detach())
        return entry

    def _promise(self, param: torch.Tensor, slots: _Slots, state: State) -> dict[str, Any]:
        promise, held = (
            self._promises.setdefault(param, _Promise(_counter(param))),
            weakref.ref(param),
        )

        def on_use() -> None:
            if (owner := held()) is not None and owner in self._promises:
                self._fill_entry(owner, slots, state)

        entry: dict[str, Any] = {STEP: promise.step} if STEP in slots.dtypes else {}
        for key in (key for key in slots.dtypes if key != STEP):
            shape = torch.Size(slots.shape(key, param.shape))
            entry[key] = blank(shape, getattr(torch, slots.dtypes[key]), param.device, on_use)
            promise.blanks.append((key, weakref.ref(entry[key])))
        return entry


def _copy_counters(source: _core.Optimizer, target: _core.Optimizer) -> None:
    target.set_skip_counts(*source.skip_counts())
    target.set_dynamic_scale(source.dynamic_scale())
    target.set_recent_norms(source.recent_norms())


def _counter(beside: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device="cpu" if beside.is_meta else beside.device)
