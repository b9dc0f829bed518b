"""A checkpoint, as the loader sees it. Its files are read twice: to check them, and to copy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .. import _core
from .._errors import CheckpointError, quoted, retold
from .._shard import flat_region
from .._state import migrate
from .._state.record import LiveParam, Record
from .._state.slots import SLOTS, STEP, Filling, Slot, SlotTable, is_of_weight
from .._state.snapshot import Pairs, Parts, Snapshot
from .._state.view import OptimizerView
from .._types import TensorLike
from .files import nonfinite
from .files.blocks import ByteRange, IoPool
from .files.overlaps import Destination, carry, requests_for
from .files.reader import Reader, ReadRequest
from .format import dtypes, values
from .format.manifest import stage_of
from .saving.shares import checksums

Requests = list[ReadRequest[Destination]]


class CheckpointSnapshot(Snapshot):
    # `check` finds these three.
    stage: str
    extra: Any
    not_finite: set[nonfinite.Array]

    def __init__(self, reader: Reader, view: OptimizerView, parts: Parts) -> None:
        self._reader, self._view, self._parts = reader, view, parts
        self._manifest, self._pool = reader.manifest, IoPool(view.device)
        self._tensors: dict[int, TensorLike] = {}
        manifest = reader.manifest
        self.records, self.guard = manifest.parameters, manifest.guard
        self.lists_frozen = migrate.lists_frozen(manifest.version)
        self.left_out = manifest.left_out or ()
        self.groups = [(each.algorithm, self._decoded(each.options)) for each in manifest.groups]
        used = {record.listed_in for record in self.records}
        self.idle_groups = {at: at for at in range(len(self.groups)) if at not in used}

    def refusing(self) -> AbstractContextManager[None]:
        opening = f"{quoted(self._reader.folder.manifest)} does not fit this optimizer: "
        return retold(opening, CheckpointError)

    def telling_apart(self, group: int) -> dict[str, Any]:
        def checksum(at: int) -> str:
            return checksums([(self._view.elements("an option", self._tensors[at]), None)])[0]

        pairs = values.with_tensors(self._manifest.groups[group].options, checksum)["dict"]
        return {str(key): repr(value) for key, value in pairs}

    def slots(self, record: Record) -> dict[str, Slot]:
        found = {} if record.step is None else {STEP: SLOTS[STEP]}
        for key in filter(SLOTS.__contains__, record.arrays):
            slot = SLOTS[key]
            found[key] = slot._replace(dtype=record.arrays[key]) if slot.narrows else slot
        for key, at in record.tensors.items():
            found[key] = SLOTS[key]._replace(axes=self._manifest.tensors[at].shape)
        return found

    def check(self, params: Sequence[LiveParam], pairs: Pairs, table: SlotTable) -> None:
        for live, record in pairs:
            self._check_fit(live, record)
        self.not_finite = self._rehearse(pairs)
        for live, record in pairs:  # Only packing, and narrowing to float16, can fail.
            slots = table.of(live.group, live.weight.dtype) if live.group is not None else {}
            packed = {
                key: None for key in slots.keys() - record.arrays.keys() if slots[key].is_paired
            }
            if self._recasts(live, record) or (packed and self._parts.state):
                _core.fill_state(
                    "load",
                    [self._filling(live, record, packed if self._parts.state else {})],
                    only_check=True,
                )
        manifest, self.stage = self._manifest, stage_of(params)
        own = manifest.stages.get(self.stage)
        self.extra = self._decoded(manifest.extra if own is None else own)
        self._attached = [
            (take, self._decoded(manifest.attached[name]))
            for name, take in self._view.attachers(self._parts).items()
            if name in manifest.attached
        ]

    def copy(self, pairs: Pairs) -> None:
        # The saved sums are brought to the loss scale that the run now has.
        window_factor = self._view.owner._present_scale() / self.guard.loss_scale

        def take(
            ranges: list[ByteRange[Destination]], buffer: _core.HostBuffer, view: memoryview
        ) -> None:
            for to, _, size, at in ranges if window_factor != 1 else ():
                if to.key == "pending":
                    with np.errstate(all="ignore"):  # The guard judges the sums.
                        np.frombuffer(view[at : at + size], np.float32)[:] *= window_factor
            carry(ranges, buffer, view)

        self._pool.interruptible, requests = False, Requests()
        try:
            rest = [self._request(live, record, requests) for live, record in pairs]
            self._reader.read(requests, take, self._pool)
            for (live, record), tensors in zip(pairs, rest, strict=True):
                if tensors or self._recasts(live, record):
                    _core.fill_state("load", [self._filling(live, record, tensors)])
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. It changed after it was checked, so the optimizer is partly loaded"
            ) from None
        for attach, value in self._attached:
            attach(value)

    def _check_fit(self, live: LiveParam, record: Record) -> None:
        name, stateful = quoted(live.name), self._parts.state and not live.buffer
        there, here = record.arrays["weight"], live.weight.dtype
        if there != here and (
            stateful or (self._parts.weights and not self._recasts(live, record))
        ):
            raise _core.BadValueError(
                f"{name} is of dtype {there} there, but of dtype {here} here; cast the model as "
                "the run had, or start afresh from its weights with parts=('weights',)"
            )
        there, here = ("frozen" if each.group is None else "trained" for each in (record, live))
        if stateful and there != here:
            raise _core.BadValueError(
                f"{name} is {there} there, but {here} here; freeze and thaw as the run had before "
                "you load. load(path, parts=()) returns its extra alone"
            )

    def _recasts(self, live: LiveParam, record: Record) -> bool:
        """Whether the weight takes the saved values in another dtype."""
        both = {record.arrays["weight"], live.weight.dtype}
        floats = len(both.intersection(dtypes.FLOATS)) == 2
        return self._parts.weights and floats and not _core.read_only(live.weight)

    def _rehearse(self, pairs: Pairs) -> set[nonfinite.Array]:
        """Read and check what `copy` will read. Return the arrays that are not finite."""
        requests, scan = Requests(), nonfinite.Scan()
        for live, record in pairs:
            converts = self._recasts(live, record)
            for key in filter(self._parts.restore, record.arrays):
                # A frozen parameter's state may get another interval than it has now.
                whole = converts or key == "weight" or live.group is None
                region = live.weight_region if whole else live.state_region
                compared = live.weight if key == "weight" and not converts else None
                requests += requests_for(record, key, region, compared)
            for key in filter(self._parts.restore, record.tensors):
                requests += self._whole(record.tensors[key], None)

        def check(
            ranges: list[ByteRange[Destination]], buffer: _core.HostBuffer, view: memoryview
        ) -> None:
            scan.look(buffer, ((to.record, to.key, size, at) for to, _, size, at in ranges))
            for part in ranges:
                to, _, size, at = part
                if to.tensor is not None and _core.read_only(to.tensor):
                    saved = bytes(view[at : at + size])
                    carry([part], buffer, view, deliver=False)
                    if bytes(view[at : at + size]) != saved:
                        raise CheckpointError(
                            f"weight {quoted(to.record.name)} is read-only, "
                            "and differs from the saved one"
                        )

        self._reader.read(requests, check, self._pool)
        return scan.found

    def _request(self, live: LiveParam, record: Record, requests: Requests) -> dict[str, Any]:
        """Add what can be read straight into place. Return the rest of the state to restore."""
        held = self._view.arrays(live, filter(self._parts.restore, live.state))
        if self._recasts(live, record):
            return held
        if self._parts.weights and not _core.read_only(live.weight):
            requests += requests_for(record, "weight", live.weight_region, live.weight)
        if self._parts.state and "pending" in record.arrays:
            held["pending"] = self._view.core.pending(live.core_name)
        rest = {}
        for key, tensor in held.items():
            if key in record.tensors:
                requests += self._whole(record.tensors[key], tensor)
            elif record.arrays.get(key) == tensor.dtype:
                requests += requests_for(record, key, live.state_region, tensor)
            else:
                rest[key] = live.state[key]
        return rest

    def _filling(self, live: LiveParam, record: Record, tensors: dict[str, Any]) -> Filling:
        """Read to the host the saved arrays that the `tensors` are made from."""
        recasts, saved = self._recasts(live, record), {}
        region = live.weight_region if recasts else live.state_region
        wanted = {*tensors, *(key for each in tensors for key in SLOTS[each].replaces)}
        for key, dtype in record.arrays.items():
            slot = SLOTS.get(key)
            forms = {key, *(slot.replaces if slot else ())}
            if is_of_weight(key) if recasts else forms & wanted:
                into = _core.zeros((region.size,), dtype)
                saved[key] = _core.as_pairs(into) if slot and slot.is_paired else into
                self._reader.read(requests_for(record, key, region, into), carry, self._pool)
        return live.filling(tensors, saved, region, record.step)

    def _whole(self, position: int, into: _core.Tensor | None) -> Requests:
        record = self._manifest.tensors[position]
        return requests_for(record, "tensor", flat_region(record.shape), into)

    def _decoded(self, encoded: Any) -> Any:
        requests = Requests()

        def tensor(position: int) -> TensorLike:
            if position not in self._tensors:
                record = self._manifest.tensors[position]
                # This shows that files of that size exist, before memory is taken for them.
                list(self._reader.locate(record, "tensor", 0, record.size))
                made = self._tensors[position] = self._empty(record)
                requests.extend(self._whole(position, self._view.elements("extra", made)))
            return self._tensors[position]

        value = values.decode(encoded, tensor)
        if requests:
            self._reader.read(requests, carry, self._pool)
        return value

    def _empty(self, record: Record) -> TensorLike:
        dtype, view = record.arrays["tensor"], self._view
        if record.home == "numpy" and not dtype.startswith(("bfloat", "float8")):
            return np.empty(record.shape, dtype)
        return view.empty(record.shape, dtype, view.device if record.home == "cuda" else "cpu")
