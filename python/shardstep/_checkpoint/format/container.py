"""The header of a safetensors file.

The safetensors library reads and writes whole tensors in host memory. Checkpoints stream blocks
to and from a GPU and checksum them, so they place the bytes themselves.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..._errors import CheckpointError
from ..files.blocks import ByteRange
from . import dtypes
from .schema import load_json

S = TypeVar("S")

LONGEST_HEADER = 100_000_000  # The format's own limit.
METADATA = "__metadata__"


@dataclass
class Array(Generic[S]):
    """What to write under `label`: the bytes of `source` from the byte `first`."""

    label: str
    dtype: str
    shape: tuple[int, ...]
    source: S
    first: int = 0


def label_of(name: str, key: str) -> str:
    """Return the name of a record's array in a checkpoint's files."""
    return f"{key}:{name}"


def lay_out(
    arrays: Sequence[Array[S]], metadata: Mapping[str, str]
) -> tuple[bytes, list[ByteRange[S]]]:
    """Return a file's header, and where the arrays follow it, each aligned to its element."""
    entries: dict[str, Any] = {METADATA: metadata}
    placed, end = [], 0
    for array in sorted(arrays, key=lambda each: -dtypes.width(each.dtype)):
        size = math.prod(array.shape) * dtypes.width(array.dtype)
        dtype, shape = dtypes.stored_as(array.dtype, array.shape)
        entries[array.label] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        placed.append((array.source, array.first, size, end))
        end += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % dtypes.WIDEST)
    if len(text) > LONGEST_HEADER:
        raise CheckpointError(f"the tensors' names fill more than {LONGEST_HEADER} bytes")
    header = len(text).to_bytes(8, "little") + text
    return header, [(source, first, size, len(header) + at) for source, first, size, at in placed]


def header_size(prefix: bytes, file_size: int) -> int:
    """Return where the data starts, from the first 8 bytes. Problems are ValueErrors."""
    length = int.from_bytes(prefix, "little")
    if length > min(LONGEST_HEADER, file_size - 8):
        raise ValueError("its header is longer than the file")
    return 8 + length


def metadata_of(header: bytes) -> dict[str, Any]:
    entries = load_json(header[8:])
    metadata = entries.get(METADATA) if isinstance(entries, dict) else None
    return metadata if isinstance(metadata, dict) else {}


def offsets_of(
    header: bytes, file_size: int, expected: Mapping[str, tuple[str, int]]
) -> dict[str, int]:
    """Return where each array starts, given each one's dtype and count of elements."""
    entries = load_json(header[8:])
    if not isinstance(entries, dict) or entries.keys() - {METADATA} != expected.keys():
        raise ValueError("it holds other tensors than the manifest lists")
    spans = {}
    for label, (dtype, count) in expected.items():
        stored, size = dtypes.stored_as(dtype, (count,)), dtypes.width(dtype)
        match entries[label]:
            case {"dtype": name, "shape": shape, "data_offsets": [int(start), int(stop)]} if (
                (name, shape) == stored
                and stop - start == count * size
                and (len(header) + start) % size == 0
            ):
                spans[label] = len(header) + start, len(header) + stop
            case _:
                raise ValueError(f"its entry for {label!a} is not what the manifest says")
    ordered = sorted(spans.values())
    if [len(header)] + [stop for _, stop in ordered] != [at for at, _ in ordered] + [file_size]:
        raise ValueError("its tensors do not fill it")
    return {label: start for label, (start, _) in spans.items()}
