"""Loads a weight into another dtype, by way of its float32 masters."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .. import _core
from .._core import Region
from .._errors import CheckpointError, quoted
from .._shard import flat_region
from .._state.record import LiveParam, Record
from .._state.slots import SLOTS
from .files.blocks import IoPool
from .files.overlaps import read_region
from .files.reader import Reader
from .format import dtypes

FLOATS = "float32", "bfloat16", "float16"


def converts(record: Record, live: LiveParam) -> bool:
    """Whether the weight has another dtype here, and can take the saved values."""
    saved, own = record.arrays["weight"], live.weight.dtype
    return saved != own and saved in FLOATS and own in FLOATS and not _core.read_only(live.weight)


def joined(record: Record, stored: Callable[[str], memoryview]) -> memoryview:
    """Return some of a weight's float32 values, given a way to read those of each array."""
    dtype, weights = record.arrays["weight"], stored("weight")
    key = _master_among(record.arrays)
    extras = stored(key) if key else memoryview(bytearray())
    if dtype == "float32":
        return weights
    if dtype == "float16" and not extras:
        return np.frombuffer(weights, np.float16).astype(np.float32).data.cast("B")
    values = memoryview(bytearray(2 * len(weights)))
    _core.join_masters(dtype, weights, extras, values)
    return values


def narrowed(name: str, values: memoryview, dtype: str) -> memoryview:
    """Return float32 values in `dtype`, rounded as torch rounds them."""
    if dtype == "float32":
        return values
    wide = np.frombuffer(values, np.float32)
    narrow = _core.from_dlpack(wide).to(dtype=dtype)
    if dtype == "float16" and np.any(np.isinf(np.asarray(narrow)) & np.isfinite(wide)):
        raise CheckpointError(f"{quoted(name)} has values that are too large for float16")
    result, whole = memoryview(bytearray(len(values) // 2)), flat_region(wide.shape)
    _core.copy_overlap(_core.elements_in(result, 2), whole, narrow, whole)
    return result


def check(reader: Reader, live: LiveParam, record: Record, pool: IoPool) -> None:
    """Raise if `fill` would: only float16 can overflow."""
    if live.weight.dtype == "float16":
        narrowed(live.name, _read(reader, record, live.weight_region, pool), "float16")


def fill(
    reader: Reader,
    live: LiveParam,
    record: Record,
    held: Mapping[str, _core.Tensor],
    pool: IoPool,
) -> None:
    """Write the weight, and any master among its state, `held`."""
    region, dtype = live.weight_region, live.weight.dtype
    values = _read(reader, record, region, pool)
    if key := _master_among(held):
        width = dtypes.width(held[key].dtype)
        weights, extras = (memoryview(bytearray(region.size * each)) for each in (2, width))
        _core.split_masters(dtype, weights, extras, values)
        _core.copy_overlap(held[key], live.state_region, _core.elements_in(extras, width), region)
    else:
        weights = narrowed(live.name, values, dtype)
    _core.copy_overlap(live.weight, region, _core.elements_in(weights, dtypes.width(dtype)), region)


def _master_among(keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in SLOTS and SLOTS[key].completes), None)


def _read(reader: Reader, record: Record, region: Region, pool: IoPool) -> memoryview:
    return joined(record, lambda key: read_region(reader, record, key, region, pool))
