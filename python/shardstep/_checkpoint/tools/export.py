"""Writes a checkpoint's whole weights for use: one safetensors file, or a folder with an index."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from ... import _core
from ..._errors import CheckpointError, quoted, retold, some_quoted, touching
from ..._shard import flat_region
from ..._state.record import Record
from ..._state.slots import Filling, is_of_weight
from ..files import writer
from ..files.blocks import ByteRange, IoPool
from ..files.folder import MANIFEST, Folder, save_of, sync_directory
from ..files.modes import widest_mode
from ..files.paths import local_path
from ..files.reader import Reader
from ..format import container, dtypes
from ..format.manifest import Manifest
from .offline import Meters, read_elements, verify

DTYPES = "float32", "stored", "bfloat16", "float16"

# Hugging Face's names. Its loaders prefer the whole file to an index, and ask for the metadata.
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = re.compile(r"model-[0-9]{5,}-of-[0-9]{5,}\.safetensors")
_METADATA = {"format": "pt"}

Source = tuple[Record, str]  # A weight, and the dtype to write it in.
Arrays = list[container.Array[Source]]


def export(
    reader: Reader, target: str, dtype: str, most_bytes: int | None, meters: Meters
) -> list[str]:
    """Return what to warn of. No file is replaced until all are written."""
    path, arrays = Path(target := local_path("export", target)), _arrays(reader.manifest, dtype)
    if most_bytes is None:
        _check_file(target)
        files = {path: arrays}
    else:
        _check_folder(path)
        shards = _shards(arrays, most_bytes)
        files = {
            path / f"model-{number:05}-of-{len(shards):05}.safetensors": shard
            for number, shard in enumerate(shards, 1)
        }
    warnings = verify(reader, meters)
    if most_bytes is not None:
        Folder("export", path).create()
    replaced = [*files, *path.glob("model-*.safetensors"), path / _INDEX]
    mode = reader.folder.widest_mode(moves=True) & widest_mode(replaced)
    pool = IoPool(meter=meters("writing", sum(map(_size, arrays))))
    with contextlib.ExitStack() as stack:
        drafts = {file: stack.enter_context(_draft_for(file)) for file in files}
        for file, held in files.items():
            draft = writer.Draft(drafts[file], *container.lay_out(held, _METADATA), mode)
            writer.write([draft], reader.manifest.block_bytes, _converter(reader), pool)
        with touching(path, "write"):
            if most_bytes is not None:
                drafts[path / _INDEX] = stack.enter_context(_draft_for(path / _INDEX))
                _write_index(drafts[path / _INDEX], files, mode)
                # The index goes first and comes back last, so none ever lists two exports' files.
                (path / _INDEX).unlink(missing_ok=True)
                for stale in filter(_NUMBERED.fullmatch, os.listdir(path)):
                    (path / stale).unlink()
            for file, written in drafts.items():
                written.replace(file)
            sync_directory(file.absolute().parent)
    return warnings + _missing(reader.manifest)


def _arrays(manifest: Manifest, asked: str) -> Arrays:
    arrays: Arrays = []
    names = [record.path or record.name for record in manifest.parameters]
    if len(set(names)) < len(names):
        names = [record.name for record in manifest.parameters]
    for name, record in zip(names, manifest.parameters, strict=True):
        if name == container.METADATA:
            raise CheckpointError(f"safetensors has no room for a tensor named {name}")
        dtype = record.arrays["weight"]
        # A frozen weight has no more bits to give.
        widens_frozen = asked == "float32" and record.group is None
        if (
            asked != "stored"
            and dtype in dtypes.FLOATS
            and not (widens_frozen or record.keeps_dtype)
        ):
            dtype = asked
        arrays.append(container.Array(name, dtype, record.shape, (record, dtype)))
    return arrays


def _size(array: container.Array[Source]) -> int:
    return array.source[0].size * dtypes.width(array.dtype)


def _shards(arrays: Arrays, most_bytes: int) -> list[Arrays]:
    """A tensor is never cut, so one that is larger than the limit has a file of its own."""
    shards: list[Arrays] = [[]]
    held = 0
    for array in arrays:
        if shards[-1] and held + _size(array) > most_bytes:
            shards.append([])
            held = 0
        shards[-1].append(array)
        held += _size(array)
    return shards


def _check_file(target: str) -> None:
    if target.endswith("/") or (os.path.exists(target) and not os.path.isfile(target)):
        raise CheckpointError(
            f"{quoted(target)} is not a regular file, expected a file's name, or --max-shard-size"
        )
    if (name := Path(target).name) == MANIFEST or save_of(name):
        raise CheckpointError(f"{quoted(target)} is a checkpoint's file, expected another name")


def _check_folder(path: Path) -> None:
    if os.path.exists(path) and not os.path.isdir(path):
        raise CheckpointError(f"{quoted(path)} is a file, and --max-shard-size expects a folder")
    if os.path.lexists(path / _WHOLE):
        raise CheckpointError(
            f"from_pretrained would read {quoted(path / _WHOLE)} in place of this export; "
            "remove it, or choose another folder"
        )


@contextlib.contextmanager
def _draft_for(file: Path) -> Iterator[Path]:
    """Yield a name to write it under, which no error shows."""
    draft = file.with_name(f".shardstep-{uuid.uuid4().hex}")
    try:
        yield draft
    except CheckpointError as error:
        raise CheckpointError(str(error).replace(quoted(draft), quoted(file))) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _write_index(path: Path, files: dict[Path, Arrays], mode: int) -> None:
    index = {
        "metadata": {"total_size": sum(_size(each) for held in files.values() for each in held)},
        "weight_map": {each.label: file.name for file, held in files.items() for each in held},
    }
    path.touch(mode, exist_ok=False)
    with path.open("w") as file:
        json.dump(index, file, indent=2)
        file.flush()
        os.fsync(file.fileno())


def _converter(reader: Reader) -> writer.Fill[Source]:
    def stored(record: Record, key: str, start: int, count: int) -> _core.Tensor:
        memory = memoryview(bytearray(count * dtypes.width(record.arrays[key])))
        read_elements(reader, record, key, start, memory)
        return _typed(memory, record.arrays[key])

    def fill(ranges: list[ByteRange[Source]], _: _core.HostBuffer, view: memoryview) -> None:
        for (record, dtype), first, size, at in ranges:
            start, count = first // dtypes.width(dtype), size // dtypes.width(dtype)
            if dtype == record.arrays["weight"]:
                read_elements(reader, record, "weight", start, view[at : at + size])
                continue
            saved = {
                key: stored(record, key, start, count) for key in record.arrays if is_of_weight(key)
            }
            part, into = flat_region((count,)), _typed(view[at : at + size], dtype)
            with retold("", CheckpointError):
                _core.fill_state(
                    "load", [Filling(record.name, {}, part, saved, part, 0, into, part)]
                )

    return fill


def _typed(memory: memoryview, dtype: str) -> _core.Tensor:
    return _core.from_dlpack(_core.elements_in(memory, dtypes.width(dtype)), dtype)


def _missing(manifest: Manifest) -> list[str]:
    if not manifest.left_out:
        return []
    return [
        f"the model also has {some_quoted(manifest.left_out)}, which the optimizer was not given "
        "and this export lacks"
    ]
