"""The order of work in a save."""

import contextlib
import dataclasses
import hashlib
import json
import math
import uuid
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _core, _warnings
from .._rules import STEP
from . import dtypes, nonfinite, replacing, writer
from .blocks import IoPool, Run, Stretch, block_size, runs_of
from .errors import quoted
from .folder import Folder
from .manifest import MOST_BYTES, File, Manifest, OpenWindow, Record
from .rank_group import RankGroup
from .target import CheckpointTarget, Member, device_of, outline_fields
from .values import Encoder

# For each record: each array's elements, and the first of the record's that they begin with.
Sources = list[dict[str, tuple[_core.Tensor, int]]]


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
        fields = outline_fields(target) + _option_fields(groups)
    ranks.agree(fields)

    with ranks.together():
        target.refresh([])
        target.core.check_options()
        members = target.members()
        skips, window, own_pending, _ = target.core.progress()
    pending = set().union(*ranks.gather(own_pending))

    with ranks.together():
        pool = IoPool(device_of(members))
        parameters, sources = _parameters(target, members, pending, pool)
        sources += [{"tensor": (elements, 0)} for elements, _ in tensors]
        manifest = Manifest(
            id="",
            world_size=ranks.size,
            block_bytes=block_size(sum(each.size * each.bytes_per_element for each in parameters)),
            guard=_guard_of(target),
            skips=skips,
            window=window and OpenWindow(window[0] if window[0] >= 0 else None, window[1]),
            groups=groups,
            extra=encoded,
            parameters=parameters,
            tensors=[
                Record(str(position), elements.shape, {"tensor": elements.dtype}, home=home)
                for position, (elements, home) in enumerate(tensors)
            ],
            saved_by=target.place_in_job(),
        )
        if ranks.size > 1:
            shared = [elements for elements, _ in tensors[:in_options]]
            fields = _run_fields(manifest, members, set(own_pending))
            fields += _content_fields(members, sources, shared, pool)
    ranks.agree(fields)
    manifest.id = ranks.gather(uuid.uuid4().hex)[0]
    warnings = _write(folder, manifest, _pieces(manifest, members, ranks), sources, target, pool)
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


def _pieces(manifest: Manifest, members: Sequence[Member], ranks: RankGroup) -> list[writer.Piece]:
    """Return what this rank writes. Ranks that hold the same elements share the work."""
    records = manifest.records
    whole = [(at, 0, records[at].size) for at, each in enumerate(members) if not each.interval]
    cut = [(at, *each.interval) for at, each in enumerate(members) if each.interval]
    values = [(at, 0, records[at].size) for at in range(len(members), len(records))]
    return [
        *writer.portion(whole, records, ranks.rank, ranks.size),
        *writer.portion(cut, records, ranks.rank // ranks.shards, ranks.size // ranks.shards),
        *(values if ranks.rank == 0 else []),
    ]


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
) -> tuple[list[Record], Sources]:
    records, sources, steps = [], [], []
    for member in members:
        state = dict(member.state)
        if member.group is not None and member.core_name in pending:
            state["pending"] = target.core.pending(member.core_name)
        record = Record(member.name, member.shape, {}, member.group)
        if STEP in state:
            steps.append((record, target.elements(member.name, state.pop(STEP))))
        arrays = {"weight": (member.weight, member.shard[0] if member.shard else 0)}
        for key, tensor in state.items():
            origin = member.interval[0] if member.interval else 0
            arrays[key] = target.elements(member.name, tensor), origin
        record.arrays = {key: elements.dtype for key, (elements, _) in arrays.items()}
        if not dtypes.width(member.weight.dtype):
            raise _core.BadTypeError(
                f"save: weight {quoted(member.name)} has dtype {member.weight.dtype}, "
                "expected elements of 1, 2, 4, 8 or 16 bytes"
            )
        records.append(record)
        sources.append(arrays)

    tray, view = pool.tray(8 * len(steps))
    tray.fetch([(elements, 0, 8, 8 * i) for i, (_, elements) in enumerate(steps)])
    for (record, _), count in zip(steps, np.frombuffer(view, np.int64).tolist(), strict=True):
        record.step = count
    return records, sources


def _option_fields(groups: Sequence[tuple[str, Any]]) -> list[tuple[str, str]]:
    return sorted(
        (f"group {index}'s option {json.dumps(key)}", json.dumps(value))
        for index, (_, options) in enumerate(groups)
        for key, value in options["dict"]
    )


def _run_fields(
    manifest: Manifest, members: Sequence[Member], own_pending: set[str]
) -> list[tuple[str, str]]:
    guard = {"good_steps": None, **manifest.guard}
    fields = [(key, str(value)) for key, value in guard.items()]
    fields += [("the count of skips", str(manifest.skips)), ("the window", str(manifest.window))]
    for member, record in zip(members, manifest.parameters, strict=True):
        # Unlike a shard's, the pending sums of a whole weight are the same on every rank.
        absent = member.interval is None and member.core_name not in own_pending
        keys = [key for key in record.arrays if not (absent and key == "pending")]
        placement = "sharded" if member.interval else "whole"
        name = quoted(record.name)
        fields.append((f"weight {name}", f"{placement} {member.weight.dtype} {record.shape}"))
        fields.append((f"the state of {name}", f"{', '.join(keys)} at step {record.step}"))
    return fields


def _content_fields(
    members: Sequence[Member], sources: Sources, options: Sequence[_core.Tensor], pool: IoPool
) -> list[tuple[str, str]]:
    """Return checksums of what should be the same on every rank."""
    labelled = [
        (f"the checksum of the whole weight {quoted(each.name)}", each.weight)
        for each in members
        if each.shard is None
    ]
    labelled += [
        (f"the checksum of the pending sums of {quoted(each.name)}", arrays["pending"][0])
        for each, arrays in zip(members, sources, strict=False)
        if each.interval is None and "pending" in arrays
    ]
    labelled += [("the checksum of a tensor among the options", each) for each in options]
    stretches: list[Stretch[int]] = []
    end = 0
    for index, (_, elements) in enumerate(labelled):
        size = math.prod(elements.shape) * dtypes.width(elements.dtype)
        stretches.append((index, 0, size, end))
        end += size + -size % dtypes.WIDEST
    found: list[dict[int, int]] = [{} for _ in labelled]

    def measure(_: None, run: Run[int], tray: _core.Tray, view: memoryview) -> None:
        tray.fetch([(labelled[i][1], first, size, at) for i, first, size, at in run.stretches])
        for index, first, size, at in run.stretches:
            found[index][first] = zlib.crc32(view[at : at + size])

    pool.work([(None, run) for run in runs_of(stretches, dtypes.WIDEST, end)], measure)
    return [
        (label, hashlib.sha256(str(sorted(sums.items())).encode()).hexdigest()[:16])
        for (label, _), sums in zip(labelled, found, strict=True)
    ]
