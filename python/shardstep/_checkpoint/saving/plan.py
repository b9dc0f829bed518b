"""What a save writes, whether training waits for it or not: each rank's files, then the commit."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ... import _core
from ..._state.record import Record
from ..files import nonfinite, replacing, writer
from ..files.blocks import ByteRange, IoPool
from ..files.folder import Folder
from ..format.manifest import File, Manifest

# By a record's position: each array's elements, and the first of the record's that they begin with.
Sources = dict[int, dict[str, tuple[_core.Tensor, int]]]


class _Source(NamedTuple):
    elements: _core.Tensor
    record: Record
    key: str


@dataclasses.dataclass
class SavePlan:
    """A save that has been checked and planned. It makes no collective call."""

    folder: Folder
    manifest: Manifest
    rank: int
    pieces: list[writer.Piece]  # At most one of each record.
    sources: Sources
    pool: IoPool
    comm_given: bool
    watched_buffers: set[str]  # Those that began without a NaN.

    def write(self) -> Any:
        """Write and sync this rank's files. Return what `commit` needs of it, for JSON."""
        records, watched = self.manifest.records, self.watched_buffers
        scan = nonfinite.Scan(
            lambda it, key: (it.buffer and it.name in watched) or nonfinite.must_be_finite(it, key)
        )

        def source(position: int, key: str) -> tuple[_Source, int]:
            elements, origin = self.sources[position][key]
            return _Source(elements, records[position], key), origin

        def fill(parts: list[ByteRange[_Source]], buffer: _core.HostBuffer, _: memoryview) -> None:
            buffer.fetch([(of.elements, first, size, at) for of, first, size, at in parts])
            scan.look(buffer, ((of.record, of.key, size, at) for of, _, size, at in parts))

        drafts = writer.drafts_for(self.folder, self.manifest, self.rank, self.pieces, source)
        writer.write(drafts, self.manifest.block_bytes, fill, self.pool)
        own = [
            (msgspec.structs.astuple(file), cut) for file, cut in map(writer.Draft.written, drafts)
        ]
        return [own, [each for each in scan.found if each[0] not in watched], list(scan.nans)]

    def commit(self, written: Sequence[Any]) -> list[str]:
        """On rank 0, given every rank's result. Return what to warn of."""
        folder, manifest = self.folder, self.manifest
        found = {(name, key) for _, arrays, _ in written for name, key in arrays}
        nonfinite.refuse_nans(
            ((name, key) for *_, arrays in written for name, key in arrays),
            "so nothing was saved; go on from an earlier checkpoint",
        )
        warnings = replacing.check_saver(folder, manifest, self.comm_given)
        warnings += replacing.check_finite(folder, found)
        writer.enter(manifest, [(File(*file), cut) for own, *_ in written for file, cut in own])
        folder.commit(manifest)
        return warnings
