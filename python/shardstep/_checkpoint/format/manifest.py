"""What a manifest says, and its text. docs/formats.md has each field."""

import hashlib
import json
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..._state.guard import SavedGuard
from ..._state.record import Boxes, Count, Record
from .values import tagged

FORMAT = "shardstep"
VERSION = 3
LARGEST_BLOCK = 8 << 20
MOST_BYTES = 64 << 20
MOST_FILES = 1 << 16
MOST_RECORDS = 1 << 18
# These of the guard's fields stand at the top of the text.
BESIDE_GUARD = "skipped_steps", "bad_steps_in_a_row", "window"


class File(Struct):
    name: str
    size: Annotated[int, Meta(ge=8)] = msgspec.field(name="bytes")
    crc32: Annotated[str, Meta(pattern=r"^[0-9a-f]*\Z")]  # Eight digits for each block.


class Group(Struct):
    algorithm: str
    options: Any


class SavedBy(Struct):
    """If a part of a job saved it: the job's rank that committed it, and the job's size."""

    rank: Count
    job_size: Count


class Manifest(Struct, kw_only=True):
    """A field of type `Any` holds an encoded value."""

    format: str = FORMAT
    version: Annotated[int, Meta(ge=1)] = VERSION
    id: str
    world_size: Annotated[int, Meta(ge=1, lt=2**31)]
    saved_by: SavedBy | None = None
    left_out: list[str] | None = None  # The model's tensors that it lacks, if the model was known.
    block_bytes: Annotated[int, Meta(ge=64, le=LARGEST_BLOCK)]
    guard: SavedGuard
    groups: Annotated[list[Group], Meta(max_length=MOST_RECORDS)]
    tilings: list[Boxes] = []
    parameters: Annotated[list[Record], Meta(max_length=MOST_RECORDS)]
    tensors: Annotated[list[Record], Meta(max_length=MOST_RECORDS)]
    extra: Any
    stages: dict[str, Any] = {}  # By `stage_of`: a stage's own `extra`, or None for rank 0's.
    attached: dict[
        str, Any
    ] = {}  # Modules' extra state, and the user's entries in the optimizer's.
    files: Annotated[list[File], Meta(max_length=MOST_FILES)] = []

    @property
    def records(self) -> list[Record]:
        return self.parameters + self.tensors


def stage_of(records: Iterable[Record]) -> str:
    """Return a digest of a rank's parameters' names, which is the same for all ranks of a stage."""
    names = sorted(each.name for each in records if not each.buffer)
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]


def checksum_of(content: dict[str, Any]) -> str:
    rest = {key: value for key, value in content.items() if key != "checksum"}
    canonical = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def text_of(manifest: Manifest) -> bytes:
    """Each item of a list has a line of its own."""
    boxed = dict.fromkeys(each.boxes for each in manifest.parameters if each.boxes)
    tilings: dict[Boxes | None, int] = {boxes: at for at, boxes in enumerate(boxed)}

    def listed(record: Record) -> dict[str, Any]:
        item = msgspec.structs.asdict(record)
        item.update(tiling=tilings.get(item.pop("boxes")), step=tagged(record.step))
        return item

    rest = msgspec.structs.replace(manifest, parameters=[], tensors=[], tilings=[])
    content = tagged(msgspec.to_builtins(rest)) | {"tilings": list(boxed)}
    content |= {key: content["guard"].pop(key) for key in BESIDE_GUARD}
    content |= {key: list(map(listed, getattr(manifest, key))) for key in ("parameters", "tensors")}
    content["checksum"] = checksum_of(content)

    def shown(key: str, value: Any) -> str:
        if key == "extra" or not isinstance(value, list) or not value:
            return json.dumps(value, separators=(",", ":"))
        return "[\n  " + ",\n  ".join(shown("extra", item) for item in value) + "\n ]"

    lines = ",\n".join(f' "{key}": {shown(key, value)}' for key, value in content.items())
    return f"{{\n{lines}\n}}\n".encode()
