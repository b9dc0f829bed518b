"""Reads a manifest's text, and trusts nothing in it. Problems are ValueErrors."""

import functools
import json
import math
import re
from collections import Counter
from itertools import pairwise
from typing import Any

import msgspec

from ... import _core
from ..._errors import quoted, retold
from ..._rules import RULES
from ..._state.record import Boxes, Record
from ..._state.slots import SLOTS, STEP, SlotTable
from . import dtypes, values
from .manifest import BESIDE_GUARD, FORMAT, MOST_BYTES, VERSION, Manifest, checksum_of

DATA_FILE = re.compile(r"shardstep-([0-9a-f]{32})-[0-9]{1,9}-[0-9]{1,9}\.safetensors")


def load_json(text: bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) != len(pairs):
            raise ValueError("an object has a key twice")
        return result

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON, so truncated or altered ({error})") from None


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def id_of(text: bytes) -> str:
    """Check that a manifest is intact, and return which save wrote it."""
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    if not is_ours(content := load_json(text)):
        raise ValueError("it is not a shardstep manifest")
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise ValueError(
            f"its format version is {version}, newer than {VERSION}; upgrade shardstep"
        )
    try:
        if content.get("checksum") == checksum_of(content):
            return str(content.get("id"))
    except RecursionError:
        pass
    raise ValueError("its checksum does not match, so it has been altered")


def parse(text: bytes) -> Manifest:
    id_of(text)
    content = json.loads(text, object_hook=values.untagged)
    if isinstance(content.get("guard"), dict):
        content["guard"] |= {key: content.get(key) for key in BESIDE_GUARD}
    try:
        manifest = msgspec.convert(content, Manifest)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{error}{'; upgrade shardstep' * ('unknown field' in str(error))}"
        ) from None
    with retold("in the guard, "):
        _core.check_guard(manifest.guard)
    scale, window = manifest.guard.loss_scale, manifest.guard.window
    _need(
        not window or window.loss_scale == scale, "the window", f"the guard's loss_scale, {scale}"
    )
    _check_files(manifest)
    for position, record in enumerate(manifest.tensors):
        record.name = str(position)
        alone = list(record.arrays) == ["tensor"] and dtypes.is_named(record.arrays["tensor"])
        _need(
            alone and record.home, f"tensors[{position}]", "a home, and one array of a named dtype"
        )
    for record in manifest.records:
        _check_storage(manifest, record)
    table = _slots_of_groups(manifest)
    for record in manifest.parameters:
        _check_state(manifest, record, table)
    for encoded in manifest.extra, *manifest.stages.values(), *manifest.attached.values():
        _decoded(manifest, encoded)
    for kind, listed in ("file", manifest.files), ("parameter", manifest.parameters):
        for name, count in Counter(each.name for each in listed).items():
            _need(count == 1, f"the {kind} {quoted(name)}", "it once, and not twice")
    return manifest


def _need(holds: object, subject: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"of {subject}, expected {expected}")


def _decoded(manifest: Manifest, encoded: Any) -> Any:
    return values.decode(encoded, range(len(manifest.tensors)).__getitem__)


def _check_files(manifest: Manifest) -> None:
    _need(manifest.block_bytes.bit_count() == 1, "block_bytes", "a power of two")
    for file in manifest.files:
        found, subject = DATA_FILE.fullmatch(file.name), f"the file {quoted(file.name)}"
        _need(found and found[1] == manifest.id, subject, "a file of this save, in this directory")
        blocks = -(-file.size // manifest.block_bytes)
        _need(len(file.crc32) == 8 * blocks, subject, "eight digits of crc32 for each block")


def _check_storage(manifest: Manifest, record: Record) -> None:
    need = functools.partial(_need, subject=quoted(record.name))
    need(math.prod(filter(None, record.shape)) < 2**53, expected="fewer than 2^53 elements")
    widths = map(dtypes.width, record.arrays.values())
    need(all(widths), expected="dtypes with elements of 1, 2, 4, 8 or 16 bytes")
    files, bounds = record.files, record.bounds
    known = len(set(files)) == len(files) and max(files, default=-1) < len(manifest.files)
    need(known, expected="files of the manifest, and no file twice")
    rising = len(bounds) == len(files) + 1 and all(a < b for a, b in pairwise(bounds))
    tiled = rising and (bounds[0], bounds[-1]) == (0, record.size)
    need(tiled, expected=f"bounds that rise from 0 to {record.size}, one more than its files")
    need(
        record.tiling is None or record.tiling < len(manifest.tilings),
        expected=f"no tiling {record.tiling}",
    )
    record.boxes = None if record.tiling is None else manifest.tilings[record.tiling]
    if record.boxes is not None:
        with retold(f"the boxes of {quoted(record.name)} do not tile {record.shape}: ", ValueError):
            _check_tiling(record.shape, record.boxes)


@functools.lru_cache(256)
def _check_tiling(shape: tuple[int, ...], boxes: Boxes) -> None:
    if any(math.prod(size) >= 2**53 for _, size in boxes):
        raise _core.BadValueError("one is too large")
    _core.Tiling(
        [(0, (shape, 0, 0, None)), *((0, (shape, 0, math.prod(box[1]), box)) for box in boxes)]
    )
    _need(len(set(boxes)) == len(boxes), "a tiling", "no box twice")


def _slots_of_groups(manifest: Manifest) -> SlotTable:
    rules = [(each.algorithm, _decoded(manifest, each.options)) for each in manifest.groups]
    for index, (algorithm, options) in enumerate(rules):
        _need(algorithm in RULES, f"groups[{index}]", f"the algorithm {' or '.join(RULES)}")
        alone = type(options) is dict and not options.keys() & {
            "params",
            "param_names",
            "algorithm",
        }
        _need(alone, f"groups[{index}]", "a dict of options alone")
    return SlotTable("load", rules)


def _check_state(manifest: Manifest, record: Record, table: SlotTable) -> None:
    subject, state = f"parameter {quoted(record.name)}", dict(record.arrays)
    _need(dtype := state.pop("weight", ""), subject, "a weight")
    groups = (at for at in (record.group, record.frozen_in) if at is not None)
    _need(all(at < len(manifest.groups) for at in groups), subject, "a group of the manifest")
    if record.group is not None and manifest.guard.window and state.get("pending") == "float32":
        del state["pending"]
    for key in (state | record.tensors).keys() - SLOTS.keys() - {"pending"}:
        raise ValueError(
            f"{subject} has {quoted(key)}, which is newer than this; upgrade shardstep"
        )
    _need("pending" not in state, subject, "no pending sums, since no window is open for it")
    for key, at in record.tensors.items():
        saved = manifest.tensors[at].arrays["tensor"] if at < len(manifest.tensors) else None
        _need((saved, "lines") == (SLOTS[key].dtype, SLOTS[key].extent), subject, f"a {key}")
    if record.group is None:
        kept = (
            SLOTS[k].extent == "elements" and SLOTS[k].can_be(it, dtype) for k, it in state.items()
        )
        return _need(all(kept), subject, "a frozen weight's arrays")
    with retold(f"in groups[{record.group}], ", ValueError):
        slots = table.of(record.group, dtype)
    needed = {key: slot.stored_dtype for key, slot in slots.items() if slot.extent == "elements"}
    keys = {*state, *record.tensors, *([] if record.step is None else [STEP])}
    _need(state == needed and keys == slots.keys(), subject, f"a weight with {', '.join(slots)}")
