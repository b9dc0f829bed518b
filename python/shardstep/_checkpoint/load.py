"""The order of work in a load: every rank checks all that it will copy, and only then copies."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core, _warnings
from .._errors import CheckpointError, quoted
from .._rules import MASTER_DTYPES, STEP, VARIANCE
from .._shard import flat_region
from .._state import guard, matching
from .._state.matching import Pairs
from .._state.parts import Parts
from .._state.view import Groups, LiveParam, OptimizerView, device_of
from .._types import TensorLike
from . import converting, masters
from .files import nonfinite
from .files.blocks import ByteRange, IoPool
from .files.folder import Folder
from .files.overlaps import Destination, carry, requests_for
from .files.reader import Reader, ReadRequest
from .format import values
from .format.manifest import Record, stage_of
from .saving import background
from .saving.spread import checksums


def load(target: OptimizerView, path: object, named: object, strict: object) -> Any:
    ranks = target.ranks
    saver = background.settled(target, path)
    with contextlib.ExitStack() as stack:
        with ranks.together():
            parts = Parts.named(named)
            if not isinstance(strict, bool):
                raise _core.BadTypeError(f"load: strict is {strict!r}, expected True or False")
            reader = stack.enter_context(contextlib.closing(Reader(Folder.existing("load", path))))
            manifest = reader.manifest
        asked = [("parts", str(parts)), ("strict", str(strict))]
        ranks.agree([("the id of the checkpoint", manifest.id), *asked])
        target.refresh_together(manifest.parameters if parts.state else [])

        with ranks.together(target.undo_refresh):
            restored = manifest.parameters if parts.weights else []
            members = target.members(restored)
            if not (parts.weights and parts.state):
                target.core.progress()  # It raises if an earlier load was cut short.
        held = ranks.gather([member.name for member in members])

        with ranks.together(target.undo_refresh):
            with _unfit(reader):
                pairs, left = matching.paired(manifest, members, parts, strict)
                absent = matching.unclaimed(
                    manifest, held, parts, strict, target.left_out() is not None
                )
                alike, unlike = matching.of_one_rule(manifest, target, pairs, parts)
            pool = IoPool(device_of(members))
            found = _rehearse(reader, target, pairs, parts, pool)
            stage = stage_of(each.name for each in members if not each.buffer)
            own_extra = (
                manifest.extra if manifest.stages.get(stage) is None else manifest.stages[stage]
            )
            takers = {
                k: take for k, take in target.attachers(parts).items() if k in manifest.attached
            }
            encoded = [own_extra, *map(manifest.attached.get, takers)]
            tensors = _read_tensors(reader, target, encoded, device_of(members), pool)
            extra, *attached = (values.decode(each, tensors.__getitem__) for each in encoded)
            checksum = functools.cache(
                lambda at: checksums([(target.elements("an option", tensors[at]), None)])[0]
            )
            groups: Groups = [(algorithm, {}) for algorithm, _ in target.groups()]
            with _unfit(reader):
                if parts.options:
                    new = {each.listed_in for each in members if each.name in left}
                    groups = matching.groups_for(manifest, groups, alike, tensors, checksum, new)
                fits = target.core.fits("load", target.rules(groups))
                if parts.state:
                    matching.check_lines(manifest, pairs, target.rules(groups))
                pending = [m.core_name for m, record in pairs if "pending" in record.arrays]
                resumes = parts.state or parts.options
                resumed = guard.resumed(target, manifest, parts, pending) if resumes else None
            frozen = _read_frozen_state(reader, target, pairs, parts, pool) if parts.state else []

        if not all(ranks.gather(fits)):
            target.core.expect_change()
        with ranks.together(target.undo_refresh), _unfit(reader):
            if resumed:
                target.core.resume(target.rules(groups), *resumed[:2], target.stream)
                target.owner._take_guard(resumed.options)
            target.core.set_defined(False)
            target.adopt(groups, frozen)

        with ranks.together():
            pool.interruptible = False
            # The rules decide the state's entries, and under ZeRO its intervals.
            pairs = matching.paired(manifest, target.members(restored), parts, strict)[0]
            _copy(reader, target, pairs, parts, resumed.window_factor if resumed else 1, pool)
            for take, value in zip(takers.values(), attached, strict=True):
                take(value)
            saver.widest_mode &= reader.folder.widest_mode()
        target.core.set_defined(True)
    told = ranks.gather([list(found), left | unlike, stage in manifest.stages])
    left = {name: reason for _, each, _ in told for name, reason in each.items()} | absent
    found = {(name, key) for arrays, *_ in told for name, key in arrays}
    if manifest.stages and not all(known for *_, known in told):
        _warnings.warn(
            "load: the stages that saved it each gave another extra, and these stages are not "
            "those, so they get rank 0's"
        )
    for warning in nonfinite.warnings_of(found, reader.folder.path):
        _warnings.warn(f"load: {warning}")
    if left:
        _warnings.warn(f"load: {matching.left_alone(left)}")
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


def _weight_needs(member: LiveParam, record: Record) -> list[ReadRequest[Destination]]:
    return requests_for(record, "weight", member.weight_region, member.weight)


def _restores(parts: Parts, key: str) -> bool:
    return parts.weights if key == "weight" or key in MASTER_DTYPES else parts.state


def _within(parts: Parts, record: Record) -> Record:
    """Return it with only the arrays that these parts restore."""
    arrays = {key: dtype for key, dtype in record.arrays.items() if _restores(parts, key)}
    return dataclasses.replace(record, arrays=arrays, tensors=record.tensors if parts.state else {})


def _whole_state(reader: Reader, record: Record) -> dict[str, Record]:
    return {key: reader.manifest.tensors[position] for key, position in record.tensors.items()}


def _rehearse(
    reader: Reader, target: OptimizerView, pairs: Pairs, parts: Parts, pool: IoPool
) -> set[nonfinite.Array]:
    """Read and check what `_copy` will read. Return the arrays that are not finite."""
    requests, scan = list[ReadRequest[Destination]](), nonfinite.Scan()
    for member, record in pairs:
        converts = masters.converts(record, member)
        for key in _within(parts, record).arrays:
            if converts:
                requests += requests_for(record, key, member.weight_region, None)
            elif key == "weight":
                requests += _weight_needs(member, record)
            elif member.group is not None or (member.state and not parts.state):
                requests += requests_for(record, key, member.state_region, None)
        for whole in _whole_state(reader, _within(parts, record)).values():
            requests += requests_for(whole, "tensor", flat_region(whole.shape), None)
        if parts.state and "pending" in record.arrays:
            target.core.pending(member.core_name)  # Memory may run out now, but not later.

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

    reader.read(requests, check, pool)
    with _unfit(reader):
        for member, record in pairs:
            if parts.state and member.group is not None:
                converting.check(reader, member, record, pool)
            if parts.weights and masters.converts(record, member):
                masters.check(reader, member, record, pool)
    return scan.found


def _read_tensors(
    reader: Reader, target: OptimizerView, encoded: list[Any], device: str, pool: IoPool
) -> dict[int, TensorLike]:
    """Return those in these values and in the options, by position."""
    tensors, requests, wanted = dict[int, TensorLike](), [], set[int]()
    if reader.manifest.tensors:
        values.with_tensors([encoded, [each for _, each in reader.manifest.groups]], wanted.add)
    for position in sorted(wanted):
        record = reader.manifest.tensors[position]
        # This shows that files of that size exist, before memory is taken for them.
        list(reader.locate(record, "tensor", 0, record.size))
        dtype = record.arrays["tensor"]
        if record.home == "numpy" and not dtype.startswith(("bfloat", "float8")):
            tensors[position] = np.empty(record.shape, dtype)
        else:
            home = device if record.home == "cuda" else "cpu"
            tensors[position] = target.empty(record.shape, dtype, home)
        elements = target.elements("extra", tensors[position])
        requests += requests_for(record, "tensor", flat_region(record.shape), elements)
    reader.read(requests, carry, pool)
    return tensors


def _read_frozen_state(
    reader: Reader, target: OptimizerView, pairs: Pairs, parts: Parts, pool: IoPool
) -> list[LiveParam]:
    frozen = [
        (member, record) for member, record in pairs if member.group is None and not member.buffer
    ]
    for member, record in frozen:
        target.make_room(member, _within(parts, record), _whole_state(reader, record))
    _fill_state(reader, target, frozen, parts, [], pool)
    return [member for member, _ in frozen]


def _copy(
    reader: Reader,
    target: OptimizerView,
    pairs: Pairs,
    parts: Parts,
    window_factor: float,
    pool: IoPool,
) -> None:
    weights, with_state = list[ReadRequest[Destination]](), []
    try:
        for member, record in pairs:
            if parts.weights and masters.converts(record, member):
                masters.fill(reader, member, record, target.arrays(member.name, member.state), pool)
                continue
            if parts.weights and not _core.read_only(member.weight):
                weights += _weight_needs(member, record)
            if parts.state and "pending" in record.arrays:
                member.state["pending"] = target.core.pending(member.core_name)
            # A frozen one's has been read, unless it is only to get its weight's master.
            if member.group is not None or not parts.state:
                with_state.append((member, record))
        _fill_state(reader, target, with_state, parts, weights, pool, window_factor)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. It changed after it was checked, so the optimizer is partly loaded"
        ) from None


def _fill_state(
    reader: Reader,
    target: OptimizerView,
    pairs: Pairs,
    parts: Parts,
    requests: list[ReadRequest[Destination]],
    pool: IoPool,
    window_factor: float = 1,
) -> None:
    """Read the state that the members have room for, along with `requests`."""
    steps = []
    for member, whole in pairs:
        wanted = {key: each for key, each in member.state.items() if _restores(parts, key)}
        held, record = target.arrays(member.name, wanted), _within(parts, whole)
        if VARIANCE in held:
            variances = held.pop(VARIANCE)
            if saved := _whole_state(reader, record).get(VARIANCE):
                requests += requests_for(saved, "tensor", flat_region(saved.shape), variances)
            else:
                variances.copy_from(_core.zeros(variances.shape, "float32"))
        for key in converting.as_saved(record, held):
            requests += requests_for(record, key, member.state_region, held[key])
        converting.fill(reader, member, record, held, pool)
        if STEP in held:
            steps.append((held[STEP], record.step or 0))

    def take(
        ranges: list[ByteRange[Destination]], buffer: _core.HostBuffer, view: memoryview
    ) -> None:
        for to, _, size, at in ranges if window_factor != 1 else ():
            if to.key == "pending":
                with np.errstate(all="ignore"):  # The guard judges the sums.
                    np.frombuffer(view[at : at + size], np.float32)[:] *= window_factor
        carry(ranges, buffer, view)

    reader.read(requests, take, pool)
    buffer, view = pool.buffer(8 * len(steps))
    view[:] = np.array([count for _, count in steps], np.int64).tobytes()
    buffer.deliver([(elements, 0, 8, 8 * i) for i, (elements, _) in enumerate(steps)])
