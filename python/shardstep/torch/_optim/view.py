"""A torch optimizer's parameters, state and options, as saving and loading see them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _core
from ..._communicator import Communicator
from ..._rules import Rules, plain_options
from ..._shard import FlatLayout
from ..._state.record import Interval, LiveParam, Record
from ..._state.slots import SLOTS, Slot, SlotTable
from ..._state.view import OptimizerView
from ..._types import StreamLike
from .._compat import local
from .._dtensor import dtype_name, region_of, shape_of
from .._names import listed_once
from .entries import home_of, is_trained, new_state, tensors_of
from .surrounded import SurroundedOptimizer


class TorchView(OptimizerView):
    def __init__(
        self,
        call: str,
        optimizer: SurroundedOptimizer,
        comm: Communicator | None,
        stream: StreamLike,
    ) -> None:
        super().__init__(call, optimizer, comm, stream)
        self.optimizer, self.sync, self.state = optimizer, optimizer._sync, optimizer._state
        self.sync.name_keeper.realign(optimizer.param_groups)
        self.listed = listed_once(optimizer.param_groups)
        self.device = self.core.device()
        self._rooms: dict[torch.Tensor, tuple[dict[str, torch.Tensor], Interval | None]] = {}
        self._brings_state = False

    def groups(self) -> Rules:
        return [
            (algorithm, {key: it for key, it in plain_options(group).items() if key != "algorithm"})
            for algorithm, group in self.optimizer._rules()
        ]

    def rules(self, saved: Sequence[Mapping[str, Any]]) -> "list[_core._Rule]":
        pairs = zip(self.optimizer._rules(), saved, strict=True)
        return [(algorithm, {**own, **options}) for (algorithm, own), options in pairs]

    def has_changed(self) -> bool:
        rules = self.optimizer._rules()
        return self.sync.ranks.comm is not None and self.sync.has_changed(rules, self.state)

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        call, sync = self.optimizer._call(self.call, self.stream), self.sync
        self._brings_state = any(record.arrays for record in saved)
        if sync.early and not sync.bound:
            sync.early.catch_up(call.rules, call.state)
            return sync.show_groups(call.rules)
        if expected:
            sync.rebuild(call.rules, call.state, expected)
        sync.refresh(call)

    def params(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        found, names = [], self.sync.members.names()
        for name, (param, group) in self.listed.items():
            live = LiveParam(name, shape_of(param), {"weight": dtype_name(param.dtype)})
            live.weight, live.shard = local(param), region_of(name, param)
            live.interval = self.sync.intervals.get(param) if self.sync.intervals else None
            live.core_name = names.get(id(param), name)
            trained = is_trained(param, self.state) and not param.is_meta
            live.group, live.frozen_in = (group, None) if trained else (None, group)
            live.frozen_at_first = name in self.optimizer._frozen_at_first
            found.append(live)
        return found

    def read_state(self, live: LiveParam) -> None:
        if not live.buffer:
            param = self.listed[live.name][0]
            live.state = tensors_of(live.name, self.state.get(param, {}))
            live.interval = self.sync.intervals.get(param) if self.sync.intervals else None

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def make_room(
        self, live: LiveParam, slots: Mapping[str, Slot], interval: Interval | None
    ) -> None:
        param, ranks = self.listed[live.name][0], self.sync.ranks
        # The core moves this part to its place when the weight thaws.
        if interval is None and ranks.zero and ranks.comm:
            interval = FlatLayout(live.shape, ranks.comm.world_size).range(ranks.comm.rank)
        home = home_of(param, self.sync.offload)
        room = new_state(param, slots, home, interval, to_load=True) if slots else {}
        self._rooms[param] = room, interval if room and not live.shard else None

    def prepare(self, table: SlotTable) -> None:
        if self.sync.early and not self.sync.bound and self._brings_state:
            self.sync.early.fill(table.rules, self.state)

    def adopt(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for group, options in zip(self.optimizer.param_groups, saved, strict=True):
            group.update(self.kept_in_place(group, options))
        for param, (room, interval) in self._rooms.items():
            own = {key: it for key, it in self.state.pop(param, {}).items() if key not in SLOTS}
            self.state.update({param: own | room} if own or room else {})
            self.sync.intervals.pop(param, None)
            self.sync.intervals.update({param: interval} if interval else {})
        self.sync.has_state |= self._brings_state
        self.optimizer._has_loaded = True
        if self.sync.bound:
            self.sync.publish(self.optimizer._rules(), self.state, loading=True)

    def cure(self, saved: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> str:
        return self.optimizer._routing().cure(saved)
