"""The order of work in a save."""

import contextlib
import itertools
import json
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from ... import _core, _warnings
from ..._errors import CheckpointError, quoted
from ..._rules import STEP, VARIANCE
from ..._state.guard import guard_of
from ..._state.rank_group import RankGroup
from ..._state.view import LiveParam, OptimizerView, device_of
from ..files.blocks import IoPool, block_size
from ..files.folder import Folder
from ..format import dtypes
from ..format.manifest import MOST_BYTES, TRAITS, Manifest, OpenWindow, Record, stage_of
from ..format.values import Encoder
from . import background, listing, spread
from .extra import Extra, Told
from .notes import Notes
from .plan import SavePlan

Arrays = dict[str, _core.Tensor]


def save(target: OptimizerView, path: object, extra: object, wait: object) -> "Future[None] | None":
    ranks = target.ranks
    saver = background.settled(target, path)
    with ranks.together():
        folder = Folder("save", path, saver.widest_mode)
        if not isinstance(wait, bool):
            raise _core.BadTypeError(f"save: wait is {wait!r}, expected True or False")
    ranks.agree([("wait", str(wait))])
    plan = _planned(target, folder, extra)
    if wait or not saver.host_copy.make_room(plan, ranks):
        _write(plan, ranks)
        return None if wait else background.finished()

    with contextlib.ExitStack() as claim:
        with ranks.together():
            plan = saver.host_copy.take(plan)
            notes = Notes(plan, ranks.size, ranks.timeout)
        _claim(plan, ranks, claim)
        with ranks.together(claim.close):
            notes.open()
        return saver.start(notes, claim.pop_all())


def _claim(plan: SavePlan, ranks: RankGroup, claim: contextlib.ExitStack) -> None:
    with ranks.together():
        if ranks.rank == 0:
            claim.enter_context(plan.folder.claim(plan.manifest.id))
    with ranks.together(claim.close):
        plan.folder.join(plan.manifest.id)


def _write(plan: SavePlan, ranks: RankGroup) -> None:
    with contextlib.ExitStack() as claim:
        _claim(plan, ranks, claim)
        with ranks.together(claim.close):
            own = plan.write()
        written = ranks.gather(own, wanted=ranks.rank == 0)
        with ranks.together(), claim:
            warnings = plan.commit(written) if ranks.rank == 0 else []
    for warning in ranks.gather(warnings)[0]:
        _warnings.warn(f"save: {warning}")


def _planned(target: OptimizerView, folder: Folder, given: object) -> SavePlan:
    """Check and compare all that will be saved, and decide which rank writes what."""
    ranks, encoder = target.ranks, Encoder()
    with ranks.together():
        groups = [
            (algorithm, encoder.encode(options, f"group {index}"))
            for index, (algorithm, options) in enumerate(target.groups())
        ]
        in_options = len(encoder.tensors)
        extra = Extra(given, ranks.rank, encoder)
        _check_length([groups, extra.encoded, extra.told])
        tensors = [_tensor(target, *each) for each in encoder.tensors]
    target.refresh_together([])

    with ranks.together():
        target.core.check_options()
        members = target.members()
        skips, window, own_pending, *_ = target.core.progress()
        guard, attachments = guard_of(target), target.attachments()
    stage = stage_of(each.name for each in members if not each.buffer)
    extra.add(
        stage,
        attachments,
        ranks,
        lambda *at: spread.checksums([(_tensor(target, *at)[0], None)])[0],
    )
    optional = dict.fromkeys(("good_steps", "spike_sigmas", "recent_norms"))
    fields = [(key, str(value)) for key, value in (optional | guard).items()]
    ranks.agree([*fields, ("the count of skips", str(skips)), ("the window", str(window))])
    pending = set().union(*ranks.gather(own_pending))

    with ranks.together():
        pool, per_rank = IoPool(device_of(members)), [_tensor(target, *at) for at in extra.tensors]
        arrays, whole, parameters = _parameters(target, members, pending, pool)
        sums = spread.checksums([(each, None) for each, _ in tensors[:in_options]])
        in_groups = [(*each, sum_) for each, sum_ in zip(_described(tensors), sums, strict=False)]
    listings = ranks.gather([groups, in_groups, parameters])
    regions = spread.gather_regions(members, ranks)
    first = [uuid.uuid4().hex, _described(tensors)] if ranks.rank == 0 else None
    firsts, own_values, own_tensors, left_out = zip(
        *ranks.gather([first, extra.told, _described(per_rank), target.left_out()]), strict=True
    )
    save_id, first_tensors = firsts[0]

    with ranks.together():
        merged = listing.merge(listings, len(first_tensors))
        if not merged.parameters:
            raise CheckpointError("the optimizer has no parameters, so there is nothing to save")
        shares = spread.shares_of(merged, regions, ranks.rank)
        replicated = _replicated(shares, members, arrays)
        # For each tensor in a value: the rank that writes it, its place there, and its record.
        values = [(0, at, _record(at, *each)) for at, each in enumerate(first_tensors)]
        values += merged.tensors
        bases = list(itertools.accumulate(map(len, own_tensors[:-1]), initial=len(values)))
        values += [
            (rank, len(tensors) + at, _record(base + at, *each))
            for rank, base in enumerate(bases)
            for at, each in enumerate(own_tensors[rank])
        ]
        encoded, told = extra.joined([Told(*each) for each in own_values], bases)
        tensors += per_rank
        for rank, member, key, record in listing.enter_whole_state(merged, len(values)):
            values.append((rank, len(tensors), record))
            tensors += [(whole[member][key], "cpu")] if rank == ranks.rank else []
        _check_length([groups, encoded, told])
        manifest = Manifest(
            id=save_id,
            world_size=ranks.size,
            block_bytes=block_size(sum(r.size * r.bytes_per_element for r in merged.parameters)),
            guard=guard,
            skips=skips,
            window=window and OpenWindow(window[0] if window[0] >= 0 else None, window[1]),
            groups=merged.groups,
            extra=encoded,
            stages=told.stages,
            attached=told.attached,
            parameters=merged.parameters,
            tensors=[record for _, _, record in values],
            saved_by=target.place_in_job(),
            left_out=None
            if None in left_out
            else sorted(set().union(*left_out) - {each.name for each in merged.parameters}),
        )
        pieces = spread.pieces_of(shares, members, merged.parameters, ranks.rank)
        sources = {each.position: _origins(each, members, arrays) for each in shares}
        for position, (rank, at, record) in enumerate(values, len(merged.parameters)):
            if rank == ranks.rank:
                pieces.append((position, 0, record.size))
                sources[position] = {"tensor": (tensors[at][0], 0)}
    spread.compare_replicas(replicated, ranks)
    watched = {each.name for each in members if not each.may_hold_nan}
    return SavePlan(folder, manifest, ranks.rank, pieces, sources, pool, target.comm_given, watched)


def _described(tensors: Sequence[tuple[_core.Tensor, str]]) -> list[tuple[Any, str, str]]:
    return [(each.shape, each.dtype, home) for each, home in tensors]


def _record(position: int, shape: Sequence[int], dtype: str, home: str) -> Record:
    return Record(str(position), tuple(shape), {"tensor": dtype}, home=home)


def _check_length(encoded: Any) -> None:
    if len(json.dumps(encoded, separators=(",", ":"))) > MOST_BYTES // 2:
        raise _core.BadValueError(
            f"save: extra and the options take more than {MOST_BYTES >> 21} MiB as JSON; "
            "keep large values in tensors"
        )


def _tensor(target: OptimizerView, where: str, value: Any) -> tuple[_core.Tensor, str]:
    """Return a tensor of a value, and its home."""
    if isinstance(value, np.ndarray):
        return target.elements(where, np.require(value, requirements=["C", "A", "W"])), "numpy"
    elements = target.elements(where, value)
    if not dtypes.is_named(elements.dtype):
        raise _core.BadTypeError(f"save: {where} has dtype {elements.dtype}; view it as integers")
    return elements, elements.device.partition(":")[0]


def _parameters(
    target: OptimizerView, members: Sequence[LiveParam], pending: set[str], pool: IoPool
) -> tuple[list[Arrays], list[Arrays], list[Any]]:
    """Return each member's arrays, its state of other shapes, and its entry in the listing."""
    held, whole, counters = [], [], {}
    for member in members:
        if not dtypes.width(member.weight.dtype):
            raise _core.BadTypeError(
                f"save: weight {quoted(member.name)} has dtype {member.weight.dtype}, "
                "expected elements of 1, 2, 4, 8 or 16 bytes"
            )
        state = dict(member.state)
        if member.group is not None and member.core_name in pending:
            state["pending"] = target.core.pending(member.core_name)
        arrays = target.arrays(member.name, state)
        if STEP in arrays:
            counters[member.name] = arrays.pop(STEP)
        whole.append({VARIANCE: arrays.pop(VARIANCE)} if VARIANCE in arrays else {})
        held.append({"weight": member.weight, **arrays})

    buffer, view = pool.buffer(8 * len(counters))
    buffer.fetch([(elements, 0, 8, 8 * i) for i, elements in enumerate(counters.values())])
    steps = dict(zip(counters, np.frombuffer(view, np.int64).tolist(), strict=True))
    return (
        held,
        whole,
        [
            listing.Item(
                m.name,
                m.shape,
                {key: each.dtype for key, each in arrays.items()},
                m.group,
                steps.get(m.name),
                {key: each.shape for key, each in others.items()},
                {key: getattr(m, key) for key in TRAITS},
            )
            for m, arrays, others in zip(members, held, whole, strict=True)
        ],
    )


def _origins(
    share: spread.Share, members: Sequence[LiveParam], arrays: Sequence[Arrays]
) -> dict[str, tuple[_core.Tensor, int]]:
    member = members[share.member]
    # Under ZeRO the weight begins before its state.
    ahead = member.state_region.interval[0] - member.weight_region.interval[0]
    return {
        key: (elements, share.start - ahead * (key == "weight"))
        for key, elements in arrays[share.member].items()
    }


def _replicated(
    shares: Sequence[spread.Share],
    members: Sequence[LiveParam],
    arrays: Sequence[Arrays],
) -> list[tuple[str, int, str]]:
    """Return checksums of the weights and pending sums that other ranks hold too."""
    labels, tensors = [], []
    for share in shares:
        member, own = members[share.member], arrays[share.member]
        name, kind = quoted(member.name), "shard of" if member.shard else "whole weight"
        if len(share.replicas) > 1:
            labels.append((f"the {kind} {name}", share.replicas[0]))
            tensors.append((member.weight, member.weight_region.size))
        if len(share.writers) > 1 and "pending" in own:
            labels.append((f"the pending sums of {name}", share.writers[0]))
            tensors.append((own["pending"], member.state_region.size))
    return [(*label, each) for label, each in zip(labels, spread.checksums(tensors), strict=True)]
