"""The order of work in a save."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _core, _warnings
from .._rules import STEP
from . import dtypes, listing, nonfinite, replacing, spread, writer
from .blocks import IoPool, Stretch, block_size
from .errors import quoted
from .folder import Folder
from .manifest import MOST_BYTES, File, Manifest, OpenWindow, Record
from .target import CheckpointTarget, Member, device_of
from .values import Encoder

Arrays = dict[str, _core.Tensor]
# By a record's position: each array's elements, and the first of the record's that they begin with.
Sources = dict[int, dict[str, tuple[_core.Tensor, int]]]


class _Source(NamedTuple):
    elements: _core.Tensor
    record: Record
    key: str


def save(target: CheckpointTarget, path: object, extra: object) -> None:
    ranks, encoder = target.ranks, Encoder()
    with ranks.together():
        folder = Folder("save", path)
        groups = [
            (algorithm, encoder.encode(options, f"group {index}"))
            for index, (algorithm, options) in enumerate(target.groups())
        ]
        in_options = len(encoder.tensors)
        encoded = encoder.encode(extra if ranks.rank == 0 else None, "extra")
        _check_length([groups, encoded])
        tensors = [_tensor(target, *each) for each in encoder.tensors]
    target.refresh_together([])

    with ranks.together():
        target.core.check_options()
        members = target.members()
        skips, window, own_pending, _ = target.core.progress()
        guard = _guard_of(target)
    fields = [(key, str(value)) for key, value in {"good_steps": None, **guard}.items()]
    ranks.agree([*fields, ("the count of skips", str(skips)), ("the window", str(window))])
    pending = set().union(*ranks.gather(own_pending))

    with ranks.together():
        pool = IoPool(device_of(members))
        arrays, parameters = _parameters(target, members, pending, pool)
        sums = spread.checksums([(each, None) for each, _ in tensors[:in_options]], pool)
        described = [(each.shape, each.dtype, home) for each, home in tensors]
        in_groups = [(*each, checksum) for each, checksum in zip(described, sums, strict=False)]
    listings, regions = (
        ranks.gather([groups, in_groups, parameters]),
        spread.gather_regions(members, ranks),
    )
    save_id, first_tensors = ranks.gather([uuid.uuid4().hex, described if ranks.rank == 0 else []])[
        0
    ]

    with ranks.together():
        merged = listing.merge(listings, len(first_tensors))
        shares = spread.shares_of(merged, regions, ranks.rank)
        replicated = _replicated(shares, members, arrays, pool)
        values = [
            (0, at, Record(str(at), tuple(shape), {"tensor": dtype}, home=home))
            for at, (shape, dtype, home) in enumerate(first_tensors)
        ] + merged.tensors
        manifest = Manifest(
            id=save_id,
            world_size=ranks.size,
            block_bytes=block_size(sum(r.size * r.bytes_per_element for r in merged.parameters)),
            guard=guard,
            skips=skips,
            window=window and OpenWindow(window[0] if window[0] >= 0 else None, window[1]),
            groups=merged.groups,
            extra=encoded,
            parameters=merged.parameters,
            tensors=[record for _, _, record in values],
            saved_by=target.place_in_job(),
        )
        pieces = spread.pieces_of(shares, members, merged.parameters, ranks.rank)
        sources = {each.position: _origins(each, members, arrays) for each in shares}
        for position, (rank, at, record) in enumerate(values, len(merged.parameters)):
            if rank == ranks.rank:
                pieces.append((position, 0, record.size))
                sources[position] = {"tensor": (tensors[at][0], 0)}
    spread.compare_replicas(replicated, ranks)
    warnings = _write(folder, manifest, pieces, sources, target, pool)
    for warning in ranks.gather(warnings)[0]:
        _warnings.warn(f"save: {warning}")


def _write(
    folder: Folder,
    manifest: Manifest,
    pieces: list[writer.Piece],
    sources: Sources,
    target: CheckpointTarget,
    pool: IoPool,
) -> list[str]:
    """Write and commit. Rank 0 returns what to warn of."""
    ranks, records = target.ranks, manifest.records
    scan, warnings = nonfinite.Scan(), []

    def source(position: int, key: str) -> tuple[_Source, int]:
        elements, origin = sources[position][key]
        return _Source(elements, records[position], key), origin

    def fill(parts: list[Stretch[_Source]], tray: _core.Tray, _: memoryview) -> None:
        tray.fetch([(of.elements, first, size, at) for of, first, size, at in parts])
        scan.look(tray, ((of.record, of.key, size, at) for of, _, size, at in parts))

    with contextlib.ExitStack() as stack:
        with ranks.together():
            if ranks.rank == 0:
                stack.enter_context(folder.claim(manifest.id))
        with ranks.together(stack.close):
            folder.join(manifest.id)
        with ranks.together(stack.close):
            drafts = writer.drafts_for(folder.path, manifest, ranks.rank, pieces, source)
            writer.write(drafts, manifest.block_bytes, fill, pool)
        own = [(dataclasses.astuple(file), cut) for file, cut in map(writer.Draft.written, drafts)]
        written = ranks.gather([own, list(scan.found)], wanted=ranks.rank == 0)
        with ranks.together(), stack:
            if ranks.rank == 0:
                found = {(name, key) for _, arrays in written for name, key in arrays}
                warnings += replacing.check_saver(folder, manifest, target.comm_given)
                warnings += replacing.check_finite(folder, found)
                writer.enter(manifest, [(File(*f), cut) for own, _ in written for f, cut in own])
                folder.commit(manifest)
    return warnings


def _check_length(encoded: Any) -> None:
    if len(json.dumps(encoded, separators=(",", ":"))) > MOST_BYTES // 2:
        raise _core.BadValueError(
            f"save: extra and the options take more than {MOST_BYTES >> 21} MiB as JSON; "
            "keep large values in tensors"
        )


def _tensor(target: CheckpointTarget, where: str, value: Any) -> tuple[_core.Tensor, str]:
    """Return a tensor of a value, and its home."""
    if isinstance(value, np.ndarray):
        return target.elements(where, np.require(value, requirements=["C", "A", "W"])), "numpy"
    elements = target.elements(where, value)
    if not dtypes.is_named(elements.dtype):
        raise _core.BadTypeError(f"save: {where} has dtype {elements.dtype}; view it as integers")
    return elements, elements.device.partition(":")[0]


def _guard_of(target: CheckpointTarget) -> dict[str, Any]:
    limit, (scale, good_steps) = target.owner.max_grad_norm, target.owner._scaler()
    return {
        "max_grad_norm": None if limit is None else float(limit),
        "nonfinite": target.owner.nonfinite or "skip",
        "loss_scale": float(scale),
        **({} if good_steps is None else {"good_steps": good_steps}),
    }


def _parameters(
    target: CheckpointTarget, members: Sequence[Member], pending: set[str], pool: IoPool
) -> tuple[list[Arrays], list[Any]]:
    """Return each member's arrays, and its entry in this rank's listing."""
    held, counters = [], {}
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
        held.append({"weight": member.weight, **arrays})

    tray, view = pool.tray(8 * len(counters))
    tray.fetch([(elements, 0, 8, 8 * i) for i, elements in enumerate(counters.values())])
    steps = dict(zip(counters, np.frombuffer(view, np.int64).tolist(), strict=True))
    return held, [
        (
            m.name,
            m.shape,
            {key: each.dtype for key, each in arrays.items()},
            m.group,
            steps.get(m.name),
        )
        for m, arrays in zip(members, held, strict=True)
    ]


def _origins(
    share: spread.Share, members: Sequence[Member], arrays: Sequence[Arrays]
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
    members: Sequence[Member],
    arrays: Sequence[Arrays],
    pool: IoPool,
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
    return [
        (*label, each) for label, each in zip(labels, spread.checksums(tensors, pool), strict=True)
    ]
