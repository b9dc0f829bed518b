"""The order of work in a load: every rank checks all that it will copy, and only then copies."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import _core, _warnings
from .._rules import STEP
from .._types import TensorLike
from . import nonfinite, values
from .blocks import IoPool, Stretch
from .errors import CheckpointError, quoted
from .folder import Folder
from .manifest import Manifest, Record
from .reader import Need, Reader
from .target import CheckpointTarget, Groups, Member, device_of, outline_fields

Pairs = Sequence[tuple[Member, Record]]


def load(target: CheckpointTarget, path: object) -> Any:
    ranks = target.ranks
    with contextlib.ExitStack() as stack:
        with ranks.together():
            reader = stack.enter_context(contextlib.closing(Reader(Folder.existing("load", path))))
            manifest, fields = reader.manifest, outline_fields(target)
        ranks.agree([("the id of the checkpoint", manifest.id), *fields])

        with ranks.together(target.undo_refresh):
            target.refresh(manifest.parameters)
            members = target.members()
            with _unfit(reader):
                pairs = _paired(manifest, target.groups(), members)
            pool = IoPool(device_of(members))
            found = _rehearse(reader, target, pairs, pool)
            groups, extra = _read_values(reader, target, device_of(members), pool)
            frozen = _read_frozen_state(reader, target, pairs, pool)

        with ranks.together(target.undo_refresh), _unfit(reader):
            _resume(target, manifest, groups, pairs)
            target.adopt(groups, frozen)

        with ranks.together():
            pool.interruptible = False
            # The rules decide the state's entries, and under ZeRO its intervals.
            _copy(reader, target, _paired(manifest, groups, target.members()), pool)
        target.core.set_defined(True)
    found = {(name, key) for arrays in ranks.gather(list(found)) for name, key in arrays}
    for warning in nonfinite.warnings_of(found, reader.folder.path):
        _warnings.warn(f"load: {warning}")
    return extra


@contextlib.contextmanager
def _unfit(reader: Reader) -> Iterator[None]:
    try:
        yield
    except (_core.BadValueError, _core.BadTypeError) as error:
        cause = str(error).removeprefix("resume: ").removeprefix("load: ")
        raise CheckpointError(
            f"{quoted(reader.folder.manifest)} does not fit this optimizer: {cause}"
        ) from None


def _paired(manifest: Manifest, groups: Groups, members: Sequence[Member]) -> Pairs:
    records = {record.name: record for record in manifest.parameters}
    names = {member.name for member in members}
    for member in members:
        if member.name not in records:
            raise _core.BadValueError(f"it has no parameter named {quoted(member.name)}")
    for name in records:
        if name not in names:
            raise _core.BadValueError(f"it has a parameter {quoted(name)}, and the optimizer none")

    def role(group: int | None) -> str:
        return "frozen" if group is None else f"trained in group {group}"

    for member in members:
        record = records[member.name]
        for saved, own in [
            (f"of shape {record.shape}", f"of shape {member.shape}"),
            (f"of dtype {record.arrays['weight']}", f"of dtype {member.weight.dtype}"),
            (role(record.group), role(member.group)),
        ]:
            if saved != own:
                raise _core.BadValueError(f"{quoted(member.name)} is {saved} there, but {own} here")
    saved_rules, own_rules = ([name for name, _ in each] for each in (manifest.groups, groups))
    if saved_rules != own_rules:
        raise _core.BadValueError(f"its groups have the rules {saved_rules}, expected {own_rules}")
    return [(member, records[member.name]) for member in members]


def _weight_need(member: Member, record: Record) -> tuple[Record, str, int, int]:
    return record, "weight", *(member.shard or (0, record.size))


def _state_needs(member: Member, record: Record) -> list[tuple[Record, str, int, int]]:
    interval = member.interval or (0, record.size)
    return [(record, key, *interval) for key in record.arrays if key != "weight"]


def _rehearse(
    reader: Reader, target: CheckpointTarget, pairs: Pairs, pool: IoPool
) -> set[nonfinite.Array]:
    """Read and check what `_copy` will read. Return the arrays that are not finite."""
    needs, scan = [], nonfinite.Scan()
    for member, record in pairs:
        state = [] if member.group is None else _state_needs(member, record)
        needs += [(*need, (member, *need[:2])) for need in [_weight_need(member, record), *state]]
        if "pending" in record.arrays:
            target.core.pending(member.core_name)  # Memory may run out now, but not later.

    def check(
        parts: list[Stretch[tuple[Member, Record, str]]], tray: _core.Tray, view: memoryview
    ) -> None:
        scan.look(tray, ((record, key, size, at) for (_, record, key), _, size, at in parts))
        for (member, _, key), first, size, at in parts:
            if key == "weight" and _core.read_only(member.weight):
                saved = bytes(view[at : at + size])
                tray.fetch([(member.weight, first, size, at)])
                if bytes(view[at : at + size]) != saved:
                    raise CheckpointError(
                        f"weight {quoted(member.name)} is read-only, and differs from the saved one"
                    )

    reader.read(needs, check, pool)
    return scan.found


def _deliver(stretches: list[Stretch[_core.Tensor]], tray: _core.Tray, _: memoryview) -> None:
    tray.deliver(stretches)


def _read_values(
    reader: Reader, target: CheckpointTarget, device: str, pool: IoPool
) -> tuple[Groups, Any]:
    manifest, tensors, needs = reader.manifest, list[TensorLike](), []
    for record in manifest.tensors:
        # This shows that files of that size exist, before memory is taken for them.
        list(reader.locate(record, "tensor", 0, record.size))
        dtype = record.arrays["tensor"]
        if record.home == "numpy" and not dtype.startswith(("bfloat", "float8")):
            tensors.append(np.empty(record.shape, dtype))
        else:
            home = device if record.home == "cuda" else "cpu"
            tensors.append(target.empty(record.shape, dtype, home))
        needs.append((record, "tensor", 0, record.size, target.elements("extra", tensors[-1])))
    reader.read(needs, _deliver, pool)
    groups = [(name, values.decode(each, tensors.__getitem__)) for name, each in manifest.groups]
    return groups, values.decode(manifest.extra, tensors.__getitem__)


def _read_frozen_state(
    reader: Reader, target: CheckpointTarget, pairs: Pairs, pool: IoPool
) -> list[Member]:
    frozen = [(member, record) for member, record in pairs if member.group is None]
    for member, record in frozen:
        target.make_room(member, record)
    _fill_state(reader, target, frozen, [], pool)
    return [member for member, _ in frozen]


def _resume(target: CheckpointTarget, manifest: Manifest, groups: Groups, pairs: Pairs) -> None:
    window = manifest.window
    counts = None
    if window:
        counts = -1 if window.count is None else window.count, window.micro_batches
    pending = [member.core_name for member, record in pairs if "pending" in record.arrays]
    guard, scale = dict(manifest.guard), (1.0, 0)
    if "good_steps" in guard:
        scale = guard["loss_scale"], guard.pop("good_steps")
        guard["loss_scale"] = "dynamic"
    progress = manifest.skips, counts, pending, scale
    target.core.resume(target.rules(groups), guard, progress, target.stream)
    target.owner._take_guard(guard)


def _copy(reader: Reader, target: CheckpointTarget, pairs: Pairs, pool: IoPool) -> None:
    weights = [(*_weight_need(m, r), m.weight) for m, r in pairs if not _core.read_only(m.weight)]
    trained = [(member, record) for member, record in pairs if member.group is not None]
    for member, record in trained:
        if "pending" in record.arrays:
            member.state["pending"] = target.core.pending(member.core_name)
    try:
        _fill_state(reader, target, trained, weights, pool)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. It changed after it was checked, so the optimizer is partly loaded"
        ) from None


def _fill_state(
    reader: Reader,
    target: CheckpointTarget,
    pairs: Pairs,
    needs: list[Need[_core.Tensor]],
    pool: IoPool,
) -> None:
    """Read the state that the members have room for, along with `needs`."""
    steps = []
    for member, record in pairs:
        held = {key: target.elements(member.name, each) for key, each in member.state.items()}
        needs += [(*need, held[need[1]]) for need in _state_needs(member, record) if held]
        if STEP in held:
            steps.append((held[STEP], record.step))
    reader.read(needs, _deliver, pool)
    tray, view = pool.tray(8 * len(steps))
    view[:] = np.array([count for _, count in steps], np.int64).tobytes()
    tray.deliver([(elements, 0, 8, 8 * i) for i, (elements, _) in enumerate(steps)])
