"""A torch optimizer, as checkpoints see it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _warnings
from ..._checkpoint import dtypes
from ..._checkpoint.errors import quoted
from ..._checkpoint.manifest import Record
from ..._checkpoint.target import CheckpointTarget, Groups, Member
from ..._core import BadValueError
from ..._rules import STATE_KEYS, STEP, tail_of
from ..._shard import FlatLayout
from ..._types import StreamLike
from .._communicator import device_of, is_distributed, resolve
from .._compat import local
from .._dtensor import drop_gathered_copies, region_of, shape_of
from .._names import listed_once
from .core_sync import CoreSync
from .groups import GroupedOptimizer
from .members import is_trained

_NOT_OPTIONS = ("params", "param_names", "algorithm")


class TorchTarget(CheckpointTarget):
    def __init__(
        self, call: str, optimizer: GroupedOptimizer, sync: CoreSync, stream: StreamLike
    ) -> None:
        comm = sync.ranks.comm
        if comm is None and is_distributed():
            comm = resolve(None, device_of(sync.names), native=False)
        super().__init__(call, optimizer, comm, stream)
        self._optimizer, self._sync = optimizer, sync
        self._sync.name_keeper.realign(optimizer.param_groups)
        self._listed = listed_once(optimizer.param_groups)
        self._enlisted: list[torch.Tensor] = []
        self.comm_given = not self._sync.ranks.from_mesh

    def groups(self) -> Groups:
        return [
            (algorithm, {key: value for key, value in group.items() if key not in _NOT_OPTIONS})
            for algorithm, group in self._optimizer._rules()
        ]

    def has_changed(self) -> bool:
        rules, state = self._optimizer._rules(), self._optimizer.state
        return self._sync.ranks.comm is not None and self._sync.has_changed(rules, state)

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        state, ranks = self._optimizer.state, self._sync.ranks
        for record in saved:
            # A plain tensor counts as trained from its first gradient on, or once it has state.
            if record.group is not None and record.name in self._listed:
                param = self._listed[record.name][0]
                plain = param.is_floating_point() and not isinstance(param, torch.nn.Parameter)
                if plain and not is_trained(param, state, ranks):
                    state[param][STEP] = torch.tensor(0)
                    self._enlisted.append(param)
        if expected:
            self._sync.rebuild(self._optimizer._rules(), state, expected)
        self._sync.refresh(self._optimizer._call(self.call, self.stream))

    def place_in_job(self) -> tuple[int, int] | None:
        if is_distributed() and (size := torch.distributed.get_world_size()) > self.ranks.size:
            return torch.distributed.get_rank(), size
        return None

    def left_out(self) -> list[str] | None:
        model = self._optimizer._model
        return None if model is None else [name for name in model.names if name not in self._listed]

    def undo_refresh(self) -> None:
        for param in self._enlisted:
            self._optimizer.state.pop(param, None)

    def members(self) -> list[Member]:
        members, model = [], self._optimizer._model
        buffers = model.buffers() if model else {}
        for name, (listed, group) in self._listed.items():
            own = self._sync.names[listed]
            trained = own in self._sync.members.trained
            param = listed if trained else buffers.get(name, listed)
            if torch.nn.parameter.is_lazy(param):
                raise BadValueError(
                    f"{self.call}: weight {quoted(name)} is lazy and has no shape yet, "
                    "expected a forward pass first"
                )
            shard = region_of(name, param)
            member = Member(name, self.elements(name, local(param)), shape_of(param), shard)
            member.read_record(self.core, own, group if trained else None)
            members.append(member)
        entries = self._optimizer.state.values() if self.call == "save" else ()
        if foreign := {key for entry in entries for key in entry}.difference(STATE_KEYS):
            _warnings.warn(
                f"save: {min(map(quoted, foreign))} in the optimizer's state is not shardstep's, "
                "and is not saved; put it in extra"
            )
        return members

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def rules(self, groups: Groups) -> list[tuple[str | None, dict[str, Any]]]:
        return [
            (algorithm, {**own, **saved})
            for (algorithm, own), (_, saved) in zip(self.groups(), groups, strict=True)
        ]

    def make_room(self, member: Member, record: Record, whole: Mapping[str, Record]) -> None:
        ranks, device = self._sync.ranks, member.weight.device
        member.interval = None
        if ranks.zero and ranks.comm:  # The core moves it to its place when the weight thaws.
            member.interval = FlatLayout(member.shape, ranks.comm.world_size).range(ranks.comm.rank)
        shape = (member.state_region.size,) if member.interval or member.shard else member.shape
        member.state = {
            key: self.empty(shape + tail_of(key), dtypes.of_entry(key, dtype), device)
            for key, dtype in record.arrays.items()
            if key != "weight"
        }
        member.state |= {
            key: self.empty(each.shape, "float32", device) for key, each in whole.items()
        }
        if record.step is not None:
            member.state[STEP] = self.empty((), "int64", device)

    def adopt(self, groups: Groups, frozen: Sequence[Member]) -> None:
        optimizer = self._optimizer
        for group, (_, saved) in zip(optimizer.param_groups, groups, strict=True):
            group.update(self.kept_in_place(group, saved))
        for member in frozen:
            param = self._listed[member.name][0]
            entry = optimizer.state.pop(param, {})
            entry = {key: each for key, each in entry.items() if key not in STATE_KEYS}
            if entry or member.state:
                optimizer.state[param] = entry | member.state
            self._sync.keep(param, optimizer.state, member.interval if member.state else None)
        self._sync.loaded(optimizer._rules(), optimizer.state)
        params = [param for param, _ in self._listed.values()]
        drop_gathered_copies(params)
        torch.autograd.graph.increment_version([p for p in params if not p.is_inference()])
