"""Whether a new checkpoint may replace the one in its directory."""

import contextlib

from ..._errors import CheckpointError, quoted
from ..._state.record import Record
from ..format import dtypes
from ..format.manifest import Manifest
from . import nonfinite
from .blocks import IoPool
from .folder import Folder
from .nonfinite import Array, Scan
from .reader import Reader


def check_finite(folder: Folder, found: set[Array]) -> list[str]:
    """Refuse if an array in `found` would replace one that is finite. Return what to warn of."""
    if not found:
        return []
    try:
        reader = Reader(folder)
    except CheckpointError:
        return nonfinite.warnings_of(found, folder.path)
    with contextlib.closing(reader):
        records, pool = {each.name: each for each in reader.manifest.parameters}, IoPool()
        for name, key in nonfinite.in_order(found):
            with contextlib.suppress(CheckpointError):
                held = name in records and key in records[name].arrays
                if held and reader.scan([(records[name], key)], Scan(_has_numbers), pool).found:
                    continue
            raise CheckpointError(
                f"{nonfinite.not_finite([(name, key)])}, so the checkpoint in "
                f"{quoted(folder.path)} was kept; load that one, or save to another directory"
            )
    return []


def check_saver(folder: Folder, new: Manifest, comm_given: bool) -> list[str]:
    """Refuse if another part of the same job saved there. Return what to warn of."""
    if new.saved_by is None:
        return []
    try:
        old = folder.read()
    except CheckpointError:
        return []
    if (
        not old.saved_by
        or old.saved_by == new.saved_by
        or old.saved_by.job_size != new.saved_by.job_size
    ):
        return []
    told = (
        f"the checkpoint in {quoted(folder.path)} was saved by other ranks of a job of this size, "
        f"led by rank {old.saved_by.rank}, such as another pipeline stage. A save covers the "
        "optimizer's comm, or else its mesh: give it a comm over all stages, or each a directory"
    )
    # Replicas of one model, each with its own communicator, may take turns.
    if comm_given and _names(old) == _names(new):
        return [f"replaced what may be another model: {told}"]
    raise CheckpointError(told)


def _names(manifest: Manifest) -> set[str]:
    return {each.name for each in manifest.parameters}


def _has_numbers(record: Record, key: str) -> bool:
    return dtypes.is_named(record.arrays[key])
