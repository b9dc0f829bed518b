"""A torch optimizer with its model, as checkpoints see them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._core import BadValueError
from ..._errors import quoted
from ..._positions import is_position
from ..._state.record import LiveParam, Record
from ..._state.slots import SLOTS
from ..._state.snapshot import Parts
from ..._types import StreamLike
from .._communicator import device_of, is_distributed, resolve
from .._compat import local
from .._dtensor import drop_gathered_copies, region_of, shape_of
from .._model import BufferSite, Model, is_dense, mark_trained, realign, was_trained
from .buffers import restore_sparse, sparse_parts, stand_in_for
from .entries import enlist, is_plain, is_trained
from .members import params_of
from .surrounded import SurroundedOptimizer
from .view import TorchView

_OWN_STATE = "state[{}]"


class ModelView(TorchView):
    def __init__(
        self, call: str, optimizer: SurroundedOptimizer, model: Model | None, stream: StreamLike
    ) -> None:
        ranks = optimizer._sync.ranks
        self._device = device_of(params_of(optimizer._rules()).values())
        whole_job = ranks.comm is None and is_distributed()
        comm = resolve(None, self._device, native=False) if whole_job else ranks.comm
        super().__init__(call, optimizer, comm, stream)
        self.comm_given, self.device = not ranks.from_mesh, str(self._device)
        self._enlisted: list[torch.Tensor] = []
        self._model, self._buffers = model, model.buffers() if model else {}
        self._stand_ins: dict[str, torch.Tensor | None] = {}

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        for record in saved:
            # A plain tensor counts as trained from its first gradient on, or once it has state.
            if record.group is not None and record.name in self.listed:
                param = self.listed[record.name][0]
                if is_plain(param) and not is_trained(param, self.state):
                    enlist(param, self.state)
                    self._enlisted.append(param)
        super().refresh(saved, expected)

    def undo_refresh(self) -> None:
        for param in self._enlisted:
            self.state.pop(param, None)

    def place_in_job(self) -> tuple[int, int] | None:
        if is_distributed() and (size := torch.distributed.get_world_size()) > self.ranks.size:
            return torch.distributed.get_rank(), size
        return None

    def left_out(self) -> list[str] | None:
        if self._model is None:
            return None
        listed = {id(param) for param, _ in self.listed.values()}
        names = [name for key, name in self._model.parameter_names().items() if key not in listed]
        for name, site in self._buffers.items():
            if (
                site.tensor is not None
                and not is_dense(site.tensor)
                and not _is_sparse(site.tensor)
            ):
                names.append(name)
        return [name for name in names if name not in self.listed]

    def attachments(self) -> dict[str, Any]:
        modules = self._model.with_extra_state() if self._model else {}
        found = {name: module.get_extra_state() for name, module in modules.items()}
        for name, site in self._buffers.items():
            if site.tensor is not None and _is_sparse(site.tensor):
                found[name] = sparse_parts(site.tensor)
        for name, (param, _) in self.listed.items():
            entry = self.state.get(param, {})
            if own := {key: value for key, value in entry.items() if key not in SLOTS}:
                found[_OWN_STATE.format(name)] = own
        return found

    def attachers(self, parts: Parts) -> dict[str, Callable[[Any], object]]:
        found: dict[str, Callable[[Any], object]] = {}
        if parts.weights and self._model:
            found |= {k: it.set_extra_state for k, it in self._model.with_extra_state().items()}
            sparse = ((k, it) for k, it in self._buffers.items() if _is_sparse(it.tensor))
            found |= {name: functools.partial(restore_sparse, site) for name, site in sparse}
        for name, (param, _) in self.listed.items() if parts.state else ():
            found[_OWN_STATE.format(name)] = functools.partial(self._restore_own_state, param)
        return found

    def params(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        found, buffers, model = [], self._live_buffers(saved), self._model
        paths = model.parameter_names() if model else {}
        named = {name: paths.get(id(param), name) for name, (param, _) in self.listed.items()}
        wide = model.float32_among(named.values()) if model else set()
        for live in super().params():
            name, param = live.name, self.listed[live.name][0]
            if name in buffers and live.group is None:  # The model knows which tensor it is now.
                continue
            buffers.pop(name, None)
            if torch.nn.parameter.is_lazy(param):
                raise BadValueError(
                    f"{self.call}: weight {quoted(name)} is lazy and has no shape yet, "
                    "expected a forward pass first"
                )
            live.weight = self.elements(name, live.weight)
            live.arrays["weight"] = live.weight.dtype
            live.keeps_dtype = named[name] in wide and param.dtype == torch.float32
            live.path = paths.get(id(param)) if is_position(name) else None
            found.append(live)
        return [*found, *buffers.values()]

    def adopt(self, saved: Sequence[Mapping[str, Any]]) -> None:
        super().adopt(saved)
        for name, made in self._stand_ins.items():
            if made is not None:
                setattr(self._buffers[name].owner, self._buffers[name].leaf, made)
        buffers = [site.tensor for site in self._buffers.values() if site.tensor is not None]
        mark_trained(
            [*self.sync.weights, *(it for it in buffers if isinstance(it, torch.nn.Parameter))]
        )
        written = [*(param for param, _ in self.listed.values()), *buffers]
        torch.autograd.graph.increment_version(
            [it for it in written if is_dense(it) and not it.is_inference()]
        )

    def _live_buffers(self, saved: Sequence[Record]) -> dict[str, LiveParam]:
        records, found, model = {record.name: record for record in saved}, {}, self._model
        self._buffers |= self._unlisted_weights({each.name for each in saved if each.buffer})
        realign(site.tensor for site in self._buffers.values())
        for name, site in self._buffers.items():
            if name in records:
                self._stand_ins[name] = stand_in_for(site, records[name], self._device)
            made = self._stand_ins.get(name)
            if (tensor := site.tensor if made is None else made) is None or not is_dense(tensor):
                continue
            own = self.elements(name, local(tensor).detach())
            live = found[name] = LiveParam(
                name, shape_of(tensor), {"weight": own.dtype}, buffer=True
            )
            live.weight, live.shard = own, region_of(name, tensor)
            is_weight = isinstance(tensor, torch.nn.Parameter)
            live.keeps_dtype = not is_weight or bool(model and model.float32_among([name]))
            live.may_hold_nan = is_weight or self.optimizer._began_with_nan.get(name, False)
        return found

    def _unlisted_weights(self, saved: set[str]) -> dict[str, BufferSite]:
        """An earlier optimizer may have trained frozen weights that this one was not given."""
        drop_gathered_copies(param for param, _ in self.listed.values())
        listed = {id(param) for param, _ in self.listed.values()}
        return {
            name: site
            for name, site in (self._model.frozen_weights() if self._model else {}).items()
            if id(site.tensor) not in listed
            and (was_trained(site.tensor) if self.call == "save" else name in saved)
        }

    def _restore_own_state(self, param: torch.Tensor, entries: Mapping[str, Any]) -> None:
        self.state[param].update(entries)


def _is_sparse(tensor: torch.Tensor | None) -> bool:
    sparse = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    return tensor is not None and tensor.layout in sparse
