"""Loads state that was saved with other `moments` or `master_bits`, one parameter at a time."""

from collections.abc import Mapping

from .. import _core
from .._rules import PACKED, STEP, tail_of
from .._state.view import LiveParam, as_arrays
from .files.blocks import IoPool
from .files.overlaps import carry, requests_for
from .files.reader import Reader
from .format import dtypes
from .format.manifest import Record

Arrays = Mapping[str, _core.Tensor]


def as_saved(record: Record, held: Arrays) -> list[str]:
    """Return the keys of the arrays that can be read straight into place."""
    return [key for key, tensor in held.items() if record.arrays.get(key) == tensor.dtype]


def check(reader: Reader, member: LiveParam, record: Record, pool: IoPool) -> None:
    """Raise if `fill` would: only packing can fail."""
    moments = ["exp_avg", "exp_avg_sq"]
    if PACKED in member.state and record.arrays.keys() >= set(moments):
        _read(reader, member, record, moments, [PACKED], pool)


def fill(reader: Reader, member: LiveParam, record: Record, held: Arrays, pool: IoPool) -> None:
    """Write all of `held` but its step count and what is `as_saved`."""
    ready = {STEP, "weight", *as_saved(record, held)}
    if not (wanted := [key for key in held if key not in ready]):
        return
    others = [key for key in record.arrays if key not in ready]
    found, region = _read(reader, member, record, others, wanted, pool), member.state_region
    for key in wanted:
        dtype = held[key].dtype
        values = found[key].to(dtype=dtype) if key in found else _core.zeros((region.size,), dtype)
        _core.copy_overlap(held[key], region, values, region)


def _read(
    reader: Reader,
    member: LiveParam,
    record: Record,
    keys: list[str],
    wanted: list[str],
    pool: IoPool,
) -> Arrays:
    region = member.state_region
    state = {
        key: _core.zeros((region.size, *tail_of(key)), dtypes.of_entry(key, record.arrays[key]))
        for key in keys
    }
    needs = [
        n for key, each in as_arrays(state).items() for n in requests_for(record, key, region, each)
    ]
    reader.read(needs, carry, pool)
    return as_arrays(state | _core.convert_state("load", member.name, state, wanted))
