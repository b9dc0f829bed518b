"""What a manifest says, and its text."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from . import dtypes
from .values import plain

FORMAT = "shardstep"
VERSION = 3
MOST_BYTES = 64 << 20
MOST_FILES = 1 << 16
MOST_RECORDS = 1 << 18
# The keys that a parameter has only where they differ from these values.
TRAITS = {"frozen_in": None, "buffer": False, "keeps_dtype": False, "path": None}

Boxes: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # Offsets and sizes.


@dataclass
class Record:
    """A parameter, or a tensor in a value. Its arrays all have its shape, and are cut alike."""

    name: str
    shape: tuple[int, ...]
    arrays: dict[str, str]  # Dtypes, by key.
    group: int | None = None  # None for all but a trained parameter.
    step: int | None = None
    home: str | None = None  # Of a tensor in a value: "cpu", "cuda" or "numpy".
    # Its elements are stored box after box, or without these in row-major order.
    boxes: Boxes | None = None
    files: list[int] = field(default_factory=list)  # The i-th has bounds[i] to bounds[i + 1].
    bounds: list[int] = field(default_factory=lambda: [0])
    # Of a parameter: its state that has a shape of its own, as positions in the manifest's tensors.
    tensors: dict[str, int] = field(default_factory=dict)
    frozen_in: int | None = None  # The group that lists a frozen parameter.
    buffer: bool = False  # Whether it is the model's, and no parameter of the optimizer's.
    keeps_dtype: bool = False  # Whether an export must leave its dtype alone.
    path: str | None = None  # The model's name for a parameter that was given none.

    @property
    def listed_in(self) -> int | None:
        return self.frozen_in if self.group is None else self.group

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes_per_element(self) -> int:
        return sum(map(dtypes.width, self.arrays.values()))

    def label(self, key: str) -> str:
        """Return an array's name in the safetensors files."""
        return f"{key}:{self.name}"


@dataclass
class File:
    name: str
    size: int
    crc32: str  # Eight hexadecimal digits for each block.


@dataclass
class OpenWindow:
    count: int | None  # None once a count from the device has been negative.
    micro_batches: int


@dataclass
class Manifest:
    id: str
    world_size: int
    block_bytes: int
    guard: dict[str, Any]
    skips: tuple[int, int]
    window: OpenWindow | None
    groups: list[tuple[str, Any]]  # An algorithm, and its options as an encoded value.
    extra: Any  # Encoded.
    parameters: list[Record]
    tensors: list[Record]
    files: list[File] = field(default_factory=list)
    # If a part of a job saved it: the job's rank that committed it, and the job's size.
    saved_by: tuple[int, int] | None = None
    # The model's tensors that it lacks, if the optimizer knew its model.
    left_out: list[str] | None = None
    # By `stage_of` each pipeline stage's names: its own `extra`, or None for rank 0's. Encoded.
    stages: dict[str, Any] = field(default_factory=dict)
    # By name: modules' extra state, and the user's own entries in the optimizer's. Encoded.
    attached: dict[str, Any] = field(default_factory=dict)
    version: int = VERSION  # Of the text that it was read from.

    @property
    def records(self) -> list[Record]:
        return self.parameters + self.tensors


def stage_of(names: Iterable[str]) -> str:
    """Return a digest of a rank's parameters' names, which is the same for all ranks of a stage."""
    return hashlib.sha256(json.dumps(sorted(names)).encode()).hexdigest()[:32]


def checksum_of(content: dict[str, Any]) -> str:
    rest = {key: value for key, value in content.items() if key != "checksum"}
    canonical = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def text_of(manifest: Manifest) -> bytes:
    content = _content_of(manifest)
    content["checksum"] = checksum_of(content)

    def shown(key: str, value: Any) -> str:
        if key == "extra" or not isinstance(value, list) or not value:
            return json.dumps(value, separators=(",", ":"))
        return "[\n  " + ",\n  ".join(shown("extra", item) for item in value) + "\n ]"

    lines = ",\n".join(f' "{key}": {shown(key, value)}' for key, value in content.items())
    return f"{{\n{lines}\n}}\n".encode()


def _content_of(manifest: Manifest) -> dict[str, Any]:
    window, part = manifest.window, manifest.saved_by
    boxed = dict.fromkeys(each.boxes for each in manifest.parameters if each.boxes)
    tilings: dict[Boxes | None, int] = {boxes: at for at, boxes in enumerate(boxed)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "id": manifest.id,
        "world_size": manifest.world_size,
        **({"saved_by": {"rank": part[0], "job_size": part[1]}} if part else {}),
        **({} if manifest.left_out is None else {"left_out": manifest.left_out}),
        "block_bytes": manifest.block_bytes,
        "guard": {
            key: list(map(plain, value)) if isinstance(value, list) else plain(value)
            for key, value in manifest.guard.items()
        },
        "skipped_steps": plain(manifest.skips[0]),
        "bad_steps_in_a_row": plain(manifest.skips[1]),
        "window": window
        and {
            "count": plain(window.count),
            "micro_batches": plain(window.micro_batches),
            "loss_scale": plain(manifest.guard["loss_scale"]),
        },
        "groups": [{"algorithm": name, "options": options} for name, options in manifest.groups],
        "tilings": list(tilings),
        "parameters": [
            {
                "name": each.name,
                "group": each.group,
                "step": plain(each.step),
                "tensors": each.tensors,
                "tiling": tilings.get(each.boxes),
                **{k: v for k, v in vars(each).items() if k in TRAITS and v is not TRAITS[k]},
                **_cut_of(each),
            }
            for each in manifest.parameters
        ],
        "tensors": [{"home": each.home, **_cut_of(each)} for each in manifest.tensors],
        "extra": manifest.extra,
        "stages": manifest.stages,
        "attached": manifest.attached,
        "files": [
            {"name": each.name, "bytes": each.size, "crc32": each.crc32} for each in manifest.files
        ],
    }


def _cut_of(record: Record) -> dict[str, Any]:
    return {
        "shape": list(record.shape),
        "arrays": record.arrays,
        "files": record.files,
        "bounds": record.bounds,
    }
