"""A torch optimizer, as checkpoints see it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._checkpoint.format import dtypes
from ..._checkpoint.format.manifest import Record
from ..._core import BadValueError
from ..._errors import quoted
from ..._positions import is_position
from ..._rules import STATE_KEYS, STEP, plain_options, tail_of
from ..._shard import FlatLayout
from ..._state.parts import Parts
from ..._state.view import Groups, LiveParam, OptimizerView
from ..._types import StreamLike
from .._communicator import device_of, is_distributed, resolve
from .._compat import local
from .._dtensor import drop_gathered_copies, region_of, shape_of
from .._model import BufferSite, Model, is_dense, mark_trained, was_trained
from .._names import listed_once
from .buffers import restore_sparse, sparse_parts, stand_in_for
from .core_sync import CoreSync
from .members import enlist, is_plain, is_trained
from .surrounded import SurroundedOptimizer

_NOT_OPTIONS = ("params", "param_names", "algorithm")
_OWN_STATE = "state[{}]"


class TorchView(OptimizerView):
    def __init__(
        self,
        call: str,
        optimizer: SurroundedOptimizer,
        sync: CoreSync,
        model: Model | None,
        stream: StreamLike,
    ) -> None:
        comm = sync.ranks.comm
        if comm is None and is_distributed():
            comm = resolve(None, device_of(sync.names), native=False)
        super().__init__(call, optimizer, comm, stream)
        self._optimizer, self._sync = optimizer, sync
        self._sync.name_keeper.realign(optimizer.param_groups)
        self._listed = listed_once(optimizer.param_groups)
        self._enlisted: list[torch.Tensor] = []
        self._model, self._buffers = model, model.buffers() if model else {}
        self._stand_ins: dict[str, torch.Tensor | None] = {}
        self.comm_given = not self._sync.ranks.from_mesh

    def groups(self) -> Groups:
        return [
            (algorithm, {k: v for k, v in plain_options(group).items() if k not in _NOT_OPTIONS})
            for algorithm, group in self._optimizer._rules()
        ]

    def has_changed(self) -> bool:
        rules, state = self._optimizer._rules(), self._optimizer.state
        return self._sync.ranks.comm is not None and self._sync.has_changed(rules, state)

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        state = self._optimizer.state
        for record in saved:
            # A plain tensor counts as trained from its first gradient on, or once it has state.
            if record.group is not None and record.name in self._listed:
                param = self._listed[record.name][0]
                if is_plain(param) and not is_trained(param, state):
                    enlist(param, state)
                    self._enlisted.append(param)
        if expected:
            self._sync.rebuild(self._optimizer._rules(), state, expected)
        self._sync.refresh(self._optimizer._call(self.call, self.stream))

    def place_in_job(self) -> tuple[int, int] | None:
        if is_distributed() and (size := torch.distributed.get_world_size()) > self.ranks.size:
            return torch.distributed.get_rank(), size
        return None

    def left_out(self) -> list[str] | None:
        if self._model is None:
            return None
        listed = {id(param) for param, _ in self._listed.values()}
        names = [name for key, name in self._model.parameter_names().items() if key not in listed]
        for name, site in self._buffers.items():
            if (
                site.tensor is not None
                and not is_dense(site.tensor)
                and not _is_sparse(site.tensor)
            ):
                names.append(name)
        return [name for name in names if name not in self._listed]

    def attachments(self) -> dict[str, Any]:
        modules = self._model.with_extra_state() if self._model else {}
        found = {name: module.get_extra_state() for name, module in modules.items()}
        for name, site in self._buffers.items():
            if site.tensor is not None and _is_sparse(site.tensor):
                found[name] = sparse_parts(site.tensor)
        for name, (param, _) in self._listed.items():
            entry = self._optimizer.state.get(param, {})
            if own := {key: value for key, value in entry.items() if key not in STATE_KEYS}:
                found[_OWN_STATE.format(name)] = own
        return found

    def attachers(self, parts: Parts) -> dict[str, Callable[[Any], object]]:
        found: dict[str, Callable[[Any], object]] = {}
        if parts.weights and self._model:
            found |= {k: it.set_extra_state for k, it in self._model.with_extra_state().items()}
            sparse = ((k, it) for k, it in self._buffers.items() if _is_sparse(it.tensor))
            found |= {name: functools.partial(restore_sparse, site) for name, site in sparse}
        for name, (param, _) in self._listed.items() if parts.state else ():
            found[_OWN_STATE.format(name)] = functools.partial(self._restore_own_state, param)
        return found

    def cure(self, saved: Mapping[str, tuple[str, Mapping[str, Any]]]) -> str:
        return self._optimizer._routing().cure(saved)

    def undo_refresh(self) -> None:
        for param in self._enlisted:
            self._optimizer.state.pop(param, None)

    def members(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        members, buffers, model = [], self._buffer_members(saved), self._model
        paths = model.parameter_names() if model else {}
        named = {name: paths.get(id(param), name) for name, (param, _) in self._listed.items()}
        wide = model.float32_among(named.values()) if model else set()
        for name, (param, group) in self._listed.items():
            own = self._sync.names[param]
            trained = own in self._sync.members.trained
            if name in buffers and not trained:  # The model knows which tensor it is now.
                continue
            buffers.pop(name, None)
            if torch.nn.parameter.is_lazy(param):
                raise BadValueError(
                    f"{self.call}: weight {quoted(name)} is lazy and has no shape yet, "
                    "expected a forward pass first"
                )
            shard = region_of(name, param)
            member = LiveParam(name, self.elements(name, local(param)), shape_of(param), shard)
            member.read_record(self.core, own, group if trained else None)
            member.frozen_in = None if trained else group
            member.keeps_dtype = named[name] in wide and param.dtype == torch.float32
            member.path = paths.get(id(param)) if is_position(name) else None
            member.once_left_out = name in self._optimizer._frozen_at_first
            members.append(member)
        return [*members, *buffers.values()]

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def rules(self, groups: Groups) -> list[tuple[str | None, dict[str, Any]]]:
        return [
            (algorithm, {**own, **saved})
            for (algorithm, own), (_, saved) in zip(self.groups(), groups, strict=True)
        ]

    def make_room(self, member: LiveParam, record: Record, whole: Mapping[str, Record]) -> None:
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

    def adopt(self, groups: Groups, frozen: Sequence[LiveParam]) -> None:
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
        optimizer._has_loaded = True
        for name, made in self._stand_ins.items():
            if made is not None:
                setattr(self._buffers[name].owner, self._buffers[name].leaf, made)
        params = [param for param, _ in self._listed.values()]
        written = [*params, *(site.tensor for site in self._buffers.values())]
        mark_trained(self._sync.weights)
        mark_trained(
            it.tensor for it in self._buffers.values() if isinstance(it.tensor, torch.nn.Parameter)
        )
        torch.autograd.graph.increment_version(
            [
                each
                for each in written
                if each is not None and is_dense(each) and not each.is_inference()
            ]
        )

    def _buffer_members(self, saved: Sequence[Record]) -> dict[str, LiveParam]:
        records, members, model = {record.name: record for record in saved}, {}, self._model
        self._buffers |= self._unlisted_weights({each.name for each in saved if each.buffer})
        for name, site in self._buffers.items():
            if name in records and name not in self._stand_ins:
                self._stand_ins[name] = stand_in_for(
                    site, records[name], device_of(self._sync.names)
                )
            made = self._stand_ins.get(name)
            if (tensor := site.tensor if made is None else made) is None or not is_dense(tensor):
                continue
            elements = self.elements(name, local(tensor).detach())
            members[name] = member = LiveParam(
                name, elements, shape_of(tensor), region_of(name, tensor)
            )
            member.buffer = member.keeps_dtype = True
            member.may_hold_nan = self._optimizer._began_with_nan.get(name, False)
            if isinstance(tensor, torch.nn.Parameter):
                member.keeps_dtype, member.may_hold_nan = (
                    bool(model and model.float32_among([name])),
                    True,
                )
        return members

    def _unlisted_weights(self, saved: set[str]) -> dict[str, BufferSite]:
        """An earlier optimizer may have trained frozen weights that this one was not given."""
        drop_gathered_copies(param for param, _ in self._listed.values())
        listed = {id(param) for param, _ in self._listed.values()}
        return {
            name: site
            for name, site in (self._model.frozen_weights() if self._model else {}).items()
            if id(site.tensor) not in listed
            and (was_trained(site.tensor) if self.call == "save" else name in saved)
        }

    def _restore_own_state(self, param: torch.Tensor, entries: Mapping[str, Any]) -> None:
        self._optimizer.state[param].update(entries)


def _is_sparse(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.layout in (
        torch.sparse_coo,
        torch.sparse_csr,
        torch.sparse_csc,
    )
