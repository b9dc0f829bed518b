"""Loads a weight into another dtype, by way of its float32 masters."""

from collections.abc import Callable, Mapping

import numpy as np

from .. import _core
from .._core import Region
from .._errors import CheckpointError, quoted
from .._rules import MASTER_DTYPES
from .._shard import flat_region
from .._state.view import LiveParam
from .files.blocks import IoPool
from .files.overlaps import carry, requests_for
from .files.reader import Reader
from .format import dtypes
from .format.manifest import Record

FLOATS = "float32", "bfloat16", "float16"


def converts(record: Record, member: LiveParam) -> bool:
    """Whether the weight has another dtype here, and can take the saved values."""
    saved, own = record.arrays["weight"], member.weight.dtype
    return saved != own and saved in FLOATS and own in FLOATS and not _core.read_only(member.weight)


def joined(record: Record, stored: Callable[[str], memoryview]) -> memoryview:
    """Return some of a weight's float32 values, given a way to read those of each array."""
    dtype, weights = record.arrays["weight"], stored("weight")
    key = next((key for key in record.arrays if key in MASTER_DTYPES), None)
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


def check(reader: Reader, member: LiveParam, record: Record, pool: IoPool) -> None:
    """Raise if `fill` would: only float16 can overflow."""
    if member.weight.dtype == "float16":
        narrowed(member.name, _read(reader, record, member.weight_region, pool), "float16")


def fill(
    reader: Reader,
    member: LiveParam,
    record: Record,
    held: Mapping[str, _core.Tensor],
    pool: IoPool,
) -> None:
    """Write the weight, and any master among its state, `held`."""
    region, dtype = member.weight_region, member.weight.dtype
    values = _read(reader, record, region, pool)
    if key := next((key for key in held if key in MASTER_DTYPES), None):
        width = dtypes.width(held[key].dtype)
        weights, extras = (memoryview(bytearray(region.size * each)) for each in (2, width))
        _core.split_masters(dtype, weights, extras, values)
        _core.copy_overlap(held[key], member.state_region, _core.elements_in(extras, width), region)
    else:
        weights = narrowed(member.name, values, dtype)
    _core.copy_overlap(
        member.weight, region, _core.elements_in(weights, dtypes.width(dtype)), region
    )


def _read(reader: Reader, record: Record, region: Region, pool: IoPool) -> memoryview:
    def stored(key: str) -> memoryview:
        width = dtypes.width(record.arrays[key])
        memory = memoryview(bytearray(region.size * width))
        reader.read(
            requests_for(record, key, region, _core.elements_in(memory, width)), carry, pool
        )
        return memory

    return joined(record, stored)
