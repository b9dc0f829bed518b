"""Work on a checkpoint that needs no optimizer: verify and reshard.

Each returns what to warn of.
"""

import uuid
from collections.abc import Callable

from msgspec.structs import replace

from ... import _core
from ..._errors import CheckpointError
from ..._shard import flat_region
from ..._state.record import Record
from ..files import nonfinite, replacing, writer
from ..files.blocks import ByteRange, IoPool, Meter
from ..files.folder import Folder
from ..files.overlaps import carry, requests_for
from ..files.reader import Reader
from ..format import dtypes
from ..format.manifest import MOST_FILES, File, Manifest

# Given a title and a count of bytes, it returns what to tell as they are done.
Meters = Callable[[str, int], Meter]
# An array of a record.
Source = tuple[Record, str]

MOST_PARTS = 1 << 22


def verify(reader: Reader, meters: Meters) -> list[str]:
    return nonfinite.warnings_of(_checked(reader, meters).found, reader.folder.path)


def verify_for_resuming(reader: Reader, meters: Meters) -> list[str]:
    """As `verify`, and a NaN, which no run recovers from, is an error."""
    found = _checked(reader, meters)
    nonfinite.refuse_nans(found.nans, "so no run can go on from this checkpoint")
    return nonfinite.warnings_of(found.found, reader.folder.path)


def _checked(reader: Reader, meters: Meters) -> nonfinite.Scan:
    total = sum(each.size for each in reader.manifest.files)
    return reader.verify(IoPool(meter=meters("checking", total)))


def reshard(reader: Reader, target: Folder, world_size: int, meters: Meters) -> list[str]:
    """Write the checkpoint again, with each parameter cut as a FlatLayout cuts it."""
    old = reader.manifest
    if not 1 <= world_size <= MOST_FILES:
        raise CheckpointError(f"the world size is {world_size}, expected 1 to {MOST_FILES}")
    if sum(min(each.size, world_size) for each in old.parameters) > MOST_PARTS:
        raise CheckpointError(f"{world_size} ranks would need more than {MOST_PARTS} parts")
    found = _checked(reader, meters).found
    new, records = _blank_copy(old, world_size), old.records
    meter = meters("writing", sum(each.size * dtypes.total_width(each.arrays) for each in records))
    pool, written = IoPool(meter=meter), list[tuple[File, list[writer.Piece]]]()

    def source(position: int, key: str) -> tuple[Source, int]:
        return (records[position], key), 0

    target.mode &= reader.folder.widest_mode(target.path.resolve() != reader.folder.path.resolve())
    with target.claim(new.id):
        replacing.check_finite(target, found)
        for rank in range(world_size):
            drafts = writer.drafts_for(target, new, rank, _pieces(new, rank), source)
            writer.write(drafts, new.block_bytes, _copier(reader), pool)
            written += map(writer.Draft.written, drafts)
        writer.enter(new, written)
        target.commit(new)
    return nonfinite.warnings_of(found, target.path)


def _blank_copy(manifest: Manifest, world_size: int) -> Manifest:
    def uncut(records: list[Record]) -> list[Record]:
        return [replace(each, boxes=None, files=[], bounds=[0]) for each in records]

    return replace(
        manifest,
        id=uuid.uuid4().hex,
        world_size=world_size,
        parameters=uncut(manifest.parameters),
        tensors=uncut(manifest.tensors),
        files=[],
        saved_by=None,
    )


def _pieces(manifest: Manifest, rank: int) -> list[writer.Piece]:
    pieces = [
        (at, *_core.FlatLayout(record.shape, manifest.world_size).range(rank))
        for at, record in enumerate(manifest.parameters)
    ]
    if rank == 0:
        pieces += [(at, 0, each.size) for at, each in enumerate(manifest.tensors, len(pieces))]
    return pieces


def _copier(reader: Reader) -> writer.Fill[Source]:
    def fill(ranges: list[ByteRange[Source]], _: _core.HostBuffer, view: memoryview) -> None:
        for (record, key), first, size, at in ranges:
            start = first // dtypes.width(record.arrays[key])
            read_elements(reader, record, key, start, view[at : at + size])

    return fill


def read_elements(reader: Reader, record: Record, key: str, start: int, into: memoryview) -> None:
    """The reader has been verified. Small pieces would each cost a whole block to check again."""
    width = dtypes.width(record.arrays[key])
    wanted = flat_region(record.shape, (start, start + len(into) // width))
    for _, _, begin, end, to in requests_for(record, key, wanted, _core.elements_in(into, width)):
        held = into if to.stored == wanted else memoryview(bytearray(to.stored.size * width))
        for index, first, size, at in reader.locate(record, key, begin, end):
            reader.read_bytes(index, at, held[first : first + size])
        if held is not into:
            carry([(to, 0, len(held), 0)], None, held)
