"""Reads a manifest's text, and trusts nothing in it. Problems are ValueErrors."""

import functools
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, TypeVar

from ... import _core
from ..._errors import quoted
from ..._guarded import fits_dynamic_scale, fits_recent_norms
from ..._rules import RULES, STEP, VARIANCE, may_keep, slots_of
from ..._shard import box_region
from . import dtypes, values
from .manifest import (
    FORMAT,
    MOST_BYTES,
    MOST_FILES,
    MOST_RECORDS,
    VERSION,
    Boxes,
    File,
    Manifest,
    OpenWindow,
    Record,
    checksum_of,
)

T = TypeVar("T")

DATA_FILE = re.compile(r"shardstep-([0-9a-f]{32})-[0-9]{1,9}-[0-9]{1,9}\.safetensors")
LARGEST_BLOCK = 8 << 20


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


def parse(text: bytes) -> Manifest:
    return _manifest(_intact(text))


def id_of(text: bytes) -> str:
    """Return which save wrote a manifest, in a fraction of the time that `parse` takes."""
    return _intact(text).get("id", str)


def _intact(text: bytes) -> "_Object":
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    content = load_json(text)
    if not is_ours(content):
        raise ValueError("it is not a shardstep manifest")
    top = _Object(content, "it")
    if (version := top.count("version", 1)) > VERSION:
        raise ValueError(
            f"its format version is {version}, newer than {VERSION}; upgrade shardstep"
        )
    try:
        intact = top.get("checksum", str) == checksum_of(content)
    except RecursionError:
        intact = False
    if not intact:
        raise ValueError("its checksum does not match, so it has been altered")
    return top


class _Object:
    """A JSON object, whose members are checked as they are taken."""

    def __init__(self, members: Any, title: str) -> None:
        if not isinstance(members, dict):
            raise ValueError(f"{title} is {reprlib.repr(members)}, expected an object")
        self.members, self.title = members, title

    def raw(self, key: str) -> Any:
        if key not in self.members:
            raise ValueError(f"{self.title} has no {key}")
        return self.members[key]

    def need(self, holds: object, key: str, expected: str) -> None:
        if not holds:
            found = reprlib.repr(self.members[key])
            raise ValueError(f"{self.title} has {key} {found}, expected {expected}")

    def get(self, key: str, kind: type[T]) -> T:
        value: T = self.raw(key)
        self.need(type(value) is kind, key, f"a {kind.__name__}")
        return value

    def value(self, key: str) -> Any:
        return values.decode(self.raw(key), ().__getitem__)

    def count(self, key: str, least: int = 0, below: int = 2**63) -> int:
        value: int = self.value(key)
        fits = type(value) is int and least <= value < below
        self.need(fits, key, f"an integer from {least} to {below - 1}")
        return value

    def maybe_count(self, key: str, below: int = 2**63) -> int | None:
        return None if self.raw(key) is None else self.count(key, 0, below)

    def counts(self, key: str, below: int = 2**53) -> list[int]:
        items = self.get(key, list)
        fits = all(type(item) is int and 0 <= item < below for item in items)
        self.need(fits, key, f"integers from 0 to {below - 1}")
        return items

    def each(self, key: str, most: int, read: Callable[["_Object", int], T]) -> list[T]:
        items = self.get(key, list)
        if len(items) > most:
            raise ValueError(f"it has {len(items)} {key}, more than the limit of {most}")
        return [read(_Object(item, f"{key}[{i}]"), i) for i, item in enumerate(items)]


def _manifest(top: _Object) -> Manifest:
    save_id, block = top.get("id", str), top.count("block_bytes", 64, LARGEST_BLOCK + 1)
    top.need(block.bit_count() == 1, "block_bytes", "a power of two")
    files = top.each("files", MOST_FILES, lambda item, _: _file(item, save_id, block))
    tensors = top.each("tensors", MOST_RECORDS, lambda item, i: _tensor(item, i, len(files)))
    groups = top.each("groups", MOST_RECORDS, lambda item, _: _group(item, tensors))
    guard = _guard(_Object(top.raw("guard"), "the guard"))
    window = None if top.raw("window") is None else _window(top, guard["loss_scale"])
    parameters = top.each(
        "parameters", MOST_RECORDS, lambda item, _: _parameter(item, groups, len(files), window)
    )
    if (version := top.count("version")) >= 2:
        top.each(
            "parameters", MOST_RECORDS, lambda item, i: _add_tensors(item, parameters[i], tensors)
        )
        _add_boxes(top, parameters)
    _check_distinct("file", [each.name for each in files])
    _check_distinct("parameter", [each.name for each in parameters])
    values.decode(top.raw("extra"), range(len(tensors)).__getitem__)
    stages, attached = (
        top.get(key, dict) if version >= 3 else {} for key in ("stages", "attached")
    )
    for encoded in *stages.values(), *attached.values():
        values.decode(encoded, range(len(tensors)).__getitem__)
    return Manifest(
        save_id,
        top.count("world_size", 1, 2**31),
        block,
        guard,
        (top.count("skipped_steps"), top.count("bad_steps_in_a_row")),
        window,
        [(algorithm, options) for algorithm, options, _ in groups],
        top.raw("extra"),
        parameters,
        tensors,
        files,
        _saved_by(top),
        _left_out(top),
        stages,
        attached,
        version,
    )


def _add_boxes(top: _Object, parameters: list[Record]) -> None:
    tilings = top.get("tilings", list)

    @functools.cache
    def checked(position: int, shape: tuple[int, ...]) -> Boxes:
        try:
            boxes = tuple((tuple(offset), tuple(size)) for offset, size in tilings[position])
            regions = [box_region(shape, box) for box in boxes]
            fault = _core.tiling_fault(shape, regions)
        except (TypeError, ValueError):
            fault = "they are not all boxes within it"
        if fault:
            raise ValueError(f"the boxes of tilings[{position}] do not tile {shape}: {fault}")
        return boxes

    def add(item: _Object, index: int) -> None:
        record = parameters[index]
        if (position := item.maybe_count("tiling", len(tilings))) is not None:
            record.boxes = checked(position, record.shape)

    top.each("parameters", MOST_RECORDS, add)


def _add_tensors(item: _Object, record: Record, tensors: list[Record]) -> None:
    own = _Object(item.get("tensors", dict), f"parameter {quoted(record.name)}")
    _refuse_newer(own.title, sorted(own.members.keys() - {VARIANCE}))
    for key in own.members:
        record.tensors[key] = own.count(key, 0, len(tensors))
        own.need(tensors[record.tensors[key]].arrays["tensor"] == "float32", key, "float32 values")


def _refuse_newer(title: str, unknown: Iterable[str]) -> None:
    for key in unknown:
        raise ValueError(f"{title} has {quoted(key)}, which is newer than this; upgrade shardstep")


def _saved_by(top: _Object) -> tuple[int, int] | None:
    if "saved_by" not in top.members:
        return None
    item = _Object(top.raw("saved_by"), "saved_by")
    return item.count("rank"), item.count("job_size", 2)


def _left_out(top: _Object) -> list[str] | None:
    if "left_out" not in top.members:
        return None
    names = top.get("left_out", list)
    top.need(all(type(name) is str for name in names), "left_out", "names")
    return names


def _check_distinct(kind: str, names: list[str]) -> None:
    for name, following in pairwise(sorted(names)):
        if name == following:
            raise ValueError(f"it lists the {kind} {quoted(name)} twice")


def _file(item: _Object, save_id: str, block: int) -> File:
    file = File(item.get("name", str), item.count("bytes", 8), item.get("crc32", str))
    found = DATA_FILE.fullmatch(file.name)
    item.need(found and found[1] == save_id, "name", "a file of this save, in this directory")
    whole = len(file.crc32) == 8 * -(-file.size // block) and re.fullmatch("[0-9a-f]*", file.crc32)
    item.need(whole, "crc32", "eight hexadecimal digits for each block")
    return file


def _guard(item: _Object) -> dict[str, Any]:
    guard = {key: item.value(key) for key in ("max_grad_norm", "nonfinite", "loss_scale")}
    limit, scale = guard["max_grad_norm"], guard["loss_scale"]
    item.need(limit is None or (type(limit) is float and limit >= 0), "max_grad_norm", "a limit")
    item.need(item.raw("nonfinite") in ("skip", "error"), "nonfinite", "'skip' or 'error'")
    item.need(type(scale) is float and 0 < scale < math.inf, "loss_scale", "a positive number")
    if "good_steps" in item.members:
        guard["good_steps"] = item.count("good_steps")
        item.need(fits_dynamic_scale(scale, guard["good_steps"]), "good_steps", "a dynamic scale's")
    if "spike_sigmas" in item.members:
        sigmas = guard["spike_sigmas"] = item.value("spike_sigmas")
        item.need(type(sigmas) is float and 3 <= sigmas < math.inf, "spike_sigmas", "at least 3")
        norms = guard["recent_norms"] = item.value("recent_norms")
        item.need(fits_recent_norms(norms), "recent_norms", "at most 128 positive numbers")
    _refuse_newer(item.title, sorted(item.members.keys() - guard.keys()))
    return guard


def _window(top: _Object, loss_scale: float) -> OpenWindow:
    item = _Object(top.raw("window"), "the window")
    item.need(item.value("loss_scale") == loss_scale, "loss_scale", f"the guard's, {loss_scale}")
    return OpenWindow(item.maybe_count("count"), item.count("micro_batches", 1))


def _group(item: _Object, tensors: list[Record]) -> tuple[str, Any, Any]:
    algorithm = item.get("algorithm", str)
    item.need(algorithm in RULES, "algorithm", " or ".join(map(repr, RULES)))
    options = values.decode(item.raw("options"), range(len(tensors)).__getitem__)
    fits = type(options) is dict and not options.keys() & {"params", "param_names", "algorithm"}
    item.need(fits, "options", "a dict of options alone")
    return algorithm, item.raw("options"), options


def _record(item: _Object, name: str, file_count: int) -> Record:
    shape, arrays = item.counts("shape"), item.get("arrays", dict)
    small = len(shape) <= 64 and math.prod(max(size, 1) for size in shape) < 2**53
    item.need(small, "shape", "at most 64 axes and fewer than 2^53 elements")
    known = all(type(dtype) is str and dtypes.width(dtype) for dtype in arrays.values())
    item.need(known, "arrays", "dtypes with elements of 1, 2, 4, 8 or 16 bytes")
    record = Record(name, tuple(shape), arrays)
    record.files, record.bounds = item.counts("files", file_count), item.counts("bounds")
    item.need(len(set(record.files)) == len(record.files), "files", "no file twice")
    tiled = (
        len(record.bounds) == len(record.files) + 1
        and (record.bounds[0], record.bounds[-1]) == (0, record.size)
        and all(start < stop for start, stop in pairwise(record.bounds))
    )
    item.need(tiled, "bounds", f"a rising list from 0 to {record.size}, one longer than its files")
    return record


def _tensor(item: _Object, position: int, file_count: int) -> Record:
    record = _record(item, str(position), file_count)
    record.home = item.get("home", str)
    item.need(record.home in ("cpu", "cuda", "numpy"), "home", "'cpu', 'cuda' or 'numpy'")
    alone = list(record.arrays) == ["tensor"] and dtypes.is_named(record.arrays["tensor"])
    item.need(alone, "arrays", "one tensor of a named dtype")
    return record


def _parameter(
    item: _Object, groups: list[tuple[str, Any, Any]], file_count: int, window: OpenWindow | None
) -> Record:
    name = item.get("name", str)
    item.title = f"parameter {quoted(name)}"
    record = _record(item, name, file_count)
    record.group, record.step = item.maybe_count("group", len(groups)), item.maybe_count("step")
    if "frozen_in" in item.members:
        record.frozen_in = item.count("frozen_in", 0, len(groups))
    for key, kind in ("buffer", bool), ("keeps_dtype", bool), ("path", str):
        if key in item.members:
            setattr(record, key, item.get(key, kind))
    state = dict(record.arrays)
    dtype = state.pop("weight", "")
    item.need(dtype, "arrays", "a weight")
    if record.group is None:
        kept = {(key, dtypes.of_array(key, held)) for key, held in may_keep(dtype) if key != STEP}
        item.need(state.items() <= kept, "arrays", "a frozen weight's")
        return record
    if state.get("pending") == "float32":
        item.need(window, "arrays", "no pending sums, since no window is open")
        del state["pending"]
    algorithm, _, options = groups[record.group]
    try:
        slots = slots_of(algorithm, dtype, options)
    except _core.Error as error:
        raise ValueError(f"in groups[{record.group}], {str(error).partition(': ')[2]}") from None
    needed = {key: dtypes.of_array(key, held) for key, held in slots.items()}
    counts = needed.pop(STEP, None) is not None
    if needed.pop(VARIANCE, None):
        item.need(VARIANCE in item.get("tensors", dict), "tensors", VARIANCE)
    item.need(state == needed, "arrays", f"a weight with {', '.join(needed)}")
    item.need((record.step is not None) == counts, "step", "a count" if counts else "none")
    return record
