"""The order of work in a load: every rank checks all that it will copy, and only then copies."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core, _warnings
from .._rules import STEP
from .._shard import flat_region
from .._types import TensorLike
from . import converting, nonfinite, values
from .blocks import IoPool, Stretch
from .errors import CheckpointError, quoted
from .folder import Folder
from .manifest import Manifest, Record
from .matching import Pairs, groups_for, paired
from .overlaps import Landing, carry, needs_of
from .reader import Need, Reader
from .spread import checksums
from .target import CheckpointTarget, Groups, Member, device_of


def load(target: CheckpointTarget, path: object) -> Any:
    ranks = target.ranks
    with contextlib.ExitStack() as stack:
        with ranks.together():
            reader = stack.enter_context(contextlib.closing(Reader(Folder.existing("load", path))))
            manifest = reader.manifest
        ranks.agree([("the id of the checkpoint", manifest.id)])
        target.refresh_together(manifest.parameters)

        with ranks.together(target.undo_refresh):
            members = target.members()
        held = ranks.gather([member.name for member in members])

        with ranks.together(target.undo_refresh):
            with _unfit(reader):
                pairs = paired(manifest, members, held)
            pool = IoPool(device_of(members))
            found = _rehearse(reader, target, pairs, pool)
            tensors = _read_tensors(reader, target, device_of(members), pool)
            extra = values.decode(manifest.extra, tensors.__getitem__)
            checksum = functools.cache(
                lambda at: checksums([(target.elements("an option", tensors[at]), None)], pool)[0]
            )
            with _unfit(reader):
                groups = groups_for(manifest, target.groups(), pairs, tensors, checksum)
                fits = target.core.fits("load", target.rules(groups))
            frozen = _read_frozen_state(reader, target, pairs, pool)

        if not all(ranks.gather(fits)):
            target.core.expect_change()
        with ranks.together(target.undo_refresh), _unfit(reader):
            _resume(target, manifest, groups, pairs)
            target.adopt(groups, frozen)

        with ranks.together():
            pool.interruptible = False
            # The rules decide the state's entries, and under ZeRO its intervals.
            _copy(reader, target, paired(manifest, target.members(), held), pool)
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


def _weight_needs(member: Member, record: Record) -> list[Need[Landing]]:
    return needs_of(record, "weight", member.weight_region, member.weight)


def _rehearse(
    reader: Reader, target: CheckpointTarget, pairs: Pairs, pool: IoPool
) -> set[nonfinite.Array]:
    """Read and check what `_copy` will read. Return the arrays that are not finite."""
    needs, scan = [], nonfinite.Scan()
    for member, record in pairs:
        needs += _weight_needs(member, record)
        for key in record.arrays.keys() - {"weight"} if member.group is not None else ():
            needs += needs_of(record, key, member.state_region, None)
        if "pending" in record.arrays:
            target.core.pending(member.core_name)  # Memory may run out now, but not later.

    def check(parts: list[Stretch[Landing]], tray: _core.Tray, view: memoryview) -> None:
        scan.look(tray, ((to.record, to.key, size, at) for to, _, size, at in parts))
        for part in parts:
            to, _, size, at = part
            if to.tensor is not None and _core.read_only(to.tensor):
                saved = bytes(view[at : at + size])
                carry([part], tray, view, deliver=False)
                if bytes(view[at : at + size]) != saved:
                    raise CheckpointError(
                        f"weight {quoted(to.record.name)} is read-only, "
                        "and differs from the saved one"
                    )

    reader.read(needs, check, pool)
    with _unfit(reader):
        for member, record in pairs:
            if member.group is not None:
                converting.check(reader, member, record, pool)
    return scan.found


def _read_tensors(
    reader: Reader, target: CheckpointTarget, device: str, pool: IoPool
) -> list[TensorLike]:
    """Return those in `extra` and the options."""
    tensors, needs = list[TensorLike](), []
    for record in reader.manifest.tensors:
        # This shows that files of that size exist, before memory is taken for them.
        list(reader.locate(record, "tensor", 0, record.size))
        dtype = record.arrays["tensor"]
        if record.home == "numpy" and not dtype.startswith(("bfloat", "float8")):
            tensors.append(np.empty(record.shape, dtype))
        else:
            home = device if record.home == "cuda" else "cpu"
            tensors.append(target.empty(record.shape, dtype, home))
        elements = target.elements("extra", tensors[-1])
        needs += needs_of(record, "tensor", flat_region(record.shape), elements)
    reader.read(needs, carry, pool)
    return tensors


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
    weights = [n for m, r in pairs if not _core.read_only(m.weight) for n in _weight_needs(m, r)]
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
    needs: list[Need[Landing]],
    pool: IoPool,
) -> None:
    """Read the state that the members have room for, along with `needs`."""
    steps = []
    for member, record in pairs:
        held = target.arrays(member.name, member.state)
        for key in converting.as_saved(record, held):
            needs += needs_of(record, key, member.state_region, held[key])
        converting.fill(reader, member, record, held, pool)
        if STEP in held:
            steps.append((held[STEP], record.step or 0))
    reader.read(needs, carry, pool)
    tray, view = pool.tray(8 * len(steps))
    view[:] = np.array([count for _, count in steps], np.int64).tobytes()
    tray.deliver([(elements, 0, 8, 8 * i) for i, (elements, _) in enumerate(steps)])
