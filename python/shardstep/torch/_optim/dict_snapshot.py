"""A state dict, ours or torch's, as the loader sees it."""

import copy
import json
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ... import _core
from ..._communicator import refusing
from ..._core import BadValueError, Region
from ..._errors import retold
from ..._rules import LAYOUT_OPTIONS
from ..._shard import flat_region
from ..._state import migrate
from ..._state.record import Interval, LiveParam, Record
from ..._state.slots import SLOTS, STEP, Filling, Slot, SlotTable
from ..._state.snapshot import Pairs, Snapshot
from .._compat import local
from .._dtensor import dtype_name, part_of, shape_of
from .._model import is_dense
from . import dormant
from .counters import take_counters
from .entries import home_of, new_state, slots_in
from .lazy_zeros import is_unused
from .naming import Groups, Source, sources_of
from .view import TorchView
from .zero_part import ZeroPart

_CALL = "load_state_dict"
# torch's AdamW overrules the last too.
_NOT_OPTIONS = "params", "param_names", "algorithm", migrate.STORED, "decoupled_weight_decay"


@dataclass
class _Saved:
    """One parameter's entry, checked."""

    region: Region
    keys: frozenset[str] = frozenset()
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # This rank's, but the count.
    interval: Interval | None = None
    others: dict[str, Any] = field(default_factory=dict)  # The user's own.


class DictSnapshot(Snapshot):
    def __init__(self, packed: Mapping[str, Any], view: TorchView) -> None:
        _check_layout(packed)
        self._view, optimizer, own = view, view.optimizer, view.optimizer.param_groups
        groups = dormant.put_back(
            [{**group, "params": list(group["params"])} for group in packed["param_groups"]], own
        )
        # `dcp_to_torch_save` makes text of the state's keys, and `dcp.load` adds such keys to ours.
        keys = {str(key): key for group in groups for key in group["params"]}
        state = {keys.get(key, key): entry for key, entry in packed["state"].items()}
        state |= {key: packed["state"][key] for key in state.keys() & packed["state"].keys()}
        version, self.guard = take_counters(groups, own)
        if optimizer.spike_sigmas is None:  # torch's broadcast would bring them to one rank alone.
            self.guard.recent_norms = []
        self._stated = [migrate.stated_format(group, version) for group in groups]
        self.groups = list(map(_rule_of, groups))
        empty = ([at for at, it in enumerate(each) if not it["params"]] for each in (own, groups))
        self.idle_groups = dict(zip(*empty, strict=False))
        sources = sources_of(groups, state, own, optimizer._frozen_at_first)
        in_parts = view.sync.ranks.zero and view.sync.ranks.several
        self._moves = in_parts and self._is_misplaced(groups, state, sources)
        self._saved: dict[str, _Saved] = {}
        with refusing(view.sync.ranks.comm if self._moves else None):
            self.records = [
                self._read(name, param, sources.get(id(param)), state)
                for name, (param, _) in view.listed.items()
            ]

    def refusing(self) -> AbstractContextManager[None]:
        return retold(f"{_CALL}: ")

    def telling_apart(self, group: int) -> dict[str, Any]:
        return {key: str(self.groups[group][1].get(key) or None) for key in LAYOUT_OPTIONS}

    def slots(self, record: Record) -> dict[str, Slot]:
        count = {} if record.step is None else {STEP: SLOTS[STEP]}
        return count | slots_in(self._saved[record.name].tensors)

    def interval(self, record: Record) -> Interval | None:
        return self._saved[record.name].interval

    def check(self, params: Sequence[LiveParam], pairs: Pairs, table: SlotTable) -> None:
        self._table, fillings = table, []
        given = [(live, record) for live, record in pairs if self._saved[live.name].keys]
        with refusing(self._view.sync.ranks.comm if self._moves else None):
            self._check_keys(given)
        if self._moves:
            self._move_into_place([live for live, _ in given if live.group is not None])
        for live, record in given:
            saved = self._saved[live.name]
            if live.group is None:  # It keeps the part that it has, for when it thaws.
                slots, live.interval = self.slots(record), saved.interval
            else:
                slots = table.of(live.group, live.arrays["weight"], live.shape, live.name)
            fillings.append(live.filling(dict.fromkeys(slots), saved.tensors, saved.region, 0))
        _core.fill_state(_CALL, fillings, only_check=True)

    def copy(self, pairs: Pairs) -> None:
        state, fillings = self._view.state, list[Filling]()
        listed = {id(param) for param, _ in self._view.listed.values()}
        for param in [param for param in state if id(param) not in listed]:
            del state[param]
        for live, record in pairs:
            param, saved = self._view.listed[live.name][0], self._saved[live.name]
            spare = self._masters_for_a_cast(live, param) if record.arrays else {}
            if (entry := state.get(param, {})).keys() - SLOTS.keys() or saved.others or spare:
                own = {key: each for key, each in entry.items() if key in SLOTS}
                state[param] = own | spare | saved.others
            fillings.append(
                live.filling(live.state | spare, saved.tensors, saved.region, record.step)
            )
        _core.fill_state(_CALL, fillings)

    def _read(
        self, name: str, param: torch.Tensor, source: Source | None, state: Mapping[Any, Any]
    ) -> Record:
        record = Record(name, shape_of(param))
        saved = self._saved[name] = _Saved(flat_region(record.shape))
        if source is None:
            return record
        entry = state.get(source.key) or {}
        if not entry and name in self._view.optimizer._frozen_at_first:
            record.frozen_in = source.group
        else:
            record.group = source.group
        if all(map(is_unused, entry.values())):
            return record
        record.step = _step_count(name, entry[STEP]) if STEP in entry else None
        saved.keys, saved.interval = frozenset(entry), entry.get("interval")
        others = {key: it for key, it in entry.items() if key not in SLOTS and key != "interval"}
        saved.others = copy.deepcopy(others) if others else {}
        for key in (key for key in entry if key in SLOTS and key != STEP):
            slot, value = SLOTS[key], entry[key]
            if not (isinstance(value, torch.Tensor) and is_dense(value)):
                found = f"{key} of {json.dumps(name)} is a {type(value).__name__}"
                raise BadValueError(f"{found}, expected a dense tensor")
            if slot.extent == "lines":
                record.tensors[key] = 0
            elif not record.arrays:
                self._locate(name, saved, value, slot)
            own = local(value)
            if slot.completes and own.dtype == torch.int32:  # See `gatherable`.
                own = own.short()
            # A master that torch's loader has cast has lost its bits.
            cast = own.is_floating_point() and dtype_name(own.dtype) != slot.dtype
            if not (slot.completes and cast):
                saved.tensors[key] = own
                record.arrays.update({key: slot.dtype} if slot.extent == "elements" else {})
        return record

    @staticmethod
    def _locate(name: str, saved: _Saved, value: torch.Tensor, slot: Slot) -> None:
        """Find which elements an entry has, from one of its tensors."""
        shape = saved.region.spec[0]
        if isinstance(value, ZeroPart):
            # torch.distributed.checkpoint fills each rank's own part, but keeps one rank's key.
            saved.interval = value.interval
        elif value.shape == slot.shape(shape) and tuple(saved.interval or ()) != (0, *shape):
            saved.interval = None  # It leaves the key beside a whole tensor too.
        if part := part_of(name, value):
            (whole, _, stop, box), axes = part, len(part[0]) - len(slot.axes)
            box = box and (box[0][:axes], box[1][:axes])
            saved.region = Region((whole[:axes], 0, stop // math.prod(slot.axes), box))
        elif saved.interval is not None:
            start, stop = saved.interval = saved.interval[0], saved.interval[1]
            saved.region = Region(
                (shape, start, stop, None), _CALL, f"the state of {json.dumps(name)}"
            )

    def _check_keys(self, given: Pairs) -> None:
        """Entries that are alike are checked once."""
        kinds: dict[tuple[int, int, str, frozenset[str]], str] = {}
        for live, record in given:
            groups, keys = (live.listed_in or 0, record.group or 0), self._saved[live.name].keys
            kinds.setdefault((*groups, live.arrays["weight"], keys), live.name)
        for (group, source, dtype, keys), first in kinds.items():
            name, stated = json.dumps(first), self._stated[source]
            algorithm, options = self._table.rules[group]
            forms = SlotTable(_CALL, [(algorithm, {}), (algorithm, {**options, **(stated or {})})])
            replaced = {key for each in keys & SLOTS.keys() for key in SLOTS[each].replaces}
            for key in (key for key in forms.of(0, "float32") if key not in keys | replaced):
                own = (it.key for it in forms.of(1, dtype).values() if key in it.replaces)
                raise BadValueError(f"the state of {name} lacks {next(own, key)!r}")
            # torch's `set_state_dict` fills a full dict up with this optimizer's own entries, so
            # one that was saved in another format shows our zeros beside its step count.
            added = keys & self._table.of(group, dtype).keys() - forms.of(1, dtype).keys()
            if stated is None or added - {STEP} or keys & replaced:
                raise BadValueError(
                    f"the state of {name} was saved with other moments or master_bits, or with a "
                    "recipe or spike_sigmas, which torch.distributed.checkpoint cannot convert; "
                    "resume with the saved options, and change them through save and load"
                )

    def _masters_for_a_cast(self, live: LiveParam, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return room for a saved master of another dtype, which the model may yet be cast to."""
        dtypes = (SLOTS[key].completes for key in self._saved[live.name].tensors)
        dtype = next(filter(None, dtypes), live.arrays["weight"])
        if live.group is None or dtype == live.arrays["weight"]:
            return {}
        masters = {k: it for k, it in self._table.of(live.group, dtype).items() if it.completes}
        home = home_of(param, self._view.sync.offload)
        return new_state(param, masters, home, live.interval, to_load=True)

    def _is_misplaced(
        self, groups: Groups, state: Mapping[Any, Any], sources: Mapping[int, Source]
    ) -> bool:
        """Whether ZeRO's state may have to move, which every rank sees without asking the rest.

        The ranks' intervals depend on which parameters are trained, and on their order.
        """
        sync = self._view.sync
        keys = (key for group in groups for key in group["params"])
        parts = [key for key in keys if _is_part(state.get(key, {}))]
        if not parts:
            return False
        before = list(map(id, sync.weights))
        sync.catch_up(self._view.optimizer._rules(), self._view.state)
        owners = {source.key: param for param, source in sources.items()}
        planned = [owners.get(it) for it in parts if type(state[it].get("interval")) is not list]
        return not before == planned == list(map(id, sync.weights))

    def _move_into_place(self, trained: Sequence[LiveParam]) -> None:
        """Collective. Exchange the saved parts for those that this rank keeps."""
        saved = {live.core_name: self._saved[live.name] for live in trained}
        given = {name: (each.tensors, each.interval) for name, each in saved.items()}
        for name, moved in self._view.core.move_into_place(given).items():
            saved[name].tensors = {key: from_dlpack(tensor) for key, tensor in moved.items()}
            shape = saved[name].region.spec[0]
            saved[name].region = flat_region(shape, self._view.core.state_interval(name))


def brings_state(packed: Mapping[str, Any]) -> bool:
    """Whether it is more than the dict of a new optimizer, which Accelerate loads back."""
    with retold(f"{_CALL}: "):
        _check_layout(packed)
    return not all(is_unused(each) for entry in packed["state"].values() for each in entry.values())


def _check_layout(packed: Mapping[str, Any]) -> None:
    def need(subject: str, value: object, kind: type, expected: str) -> None:
        if not isinstance(value, kind) or isinstance(value, str):
            raise BadValueError(f"{subject} is {reprlib.repr(value)}, expected {expected}")

    if "state" not in packed or "param_groups" not in packed:
        raise BadValueError("expected a dict with the keys 'state' and 'param_groups'")
    need("'state'", packed["state"], Mapping, "a dict")
    need("'param_groups'", packed["param_groups"], Iterable, "a list")
    for key, entry in packed["state"].items():
        need(f"state[{key!r}]", entry, Mapping, "a dict")
    for index, group in enumerate(packed["param_groups"]):
        need(f"group {index}", group, Mapping, "a dict")
        for key in "params", *(group.keys() & {"param_names", migrate.STORED}):
            need(f"{key} of group {index}", group.get(key), Iterable, "a list")


def _rule_of(group: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    if group.keys() == {"params"}:  # torch.distributed.checkpoint found no options for it.
        return None, {}
    options = copy.deepcopy({key: it for key, it in group.items() if key not in _NOT_OPTIONS})
    return str(group.get("algorithm", "muon" if "ns_steps" in group else "adamw")), options


def _is_part(entry: Mapping[str, Any]) -> bool:
    return "interval" in entry or any(isinstance(value, ZeroPart) for value in entry.values())


def _step_count(name: str, value: Any) -> int:
    count = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(count, int | float) and 0 <= count < 2**63 and count == int(count)):
        raise BadValueError(
            f"step of {json.dumps(name)} is {count!r}, expected a whole number that is not negative"
        )
    return int(count)
