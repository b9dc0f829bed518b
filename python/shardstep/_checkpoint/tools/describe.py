"""What `shardstep inspect` prints."""

import reprlib
from collections.abc import Iterator
from typing import Any

from ..._errors import quoted, some_quoted
from ..format import values
from ..format.manifest import Manifest, Record


class _Shown(str):
    """Stands for a tensor in a value."""

    def __repr__(self) -> str:
        return str(self)


def size_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def files_text(manifest: Manifest) -> str:
    count, size = len(manifest.files), sum(each.size for each in manifest.files)
    return f"{size_text(size)} in {count} file{'s' * (count != 1)}"


def lines_of(manifest: Manifest) -> Iterator[str]:
    brief = reprlib.Repr()
    brief.maxdict = brief.maxlist = brief.maxtuple = 16
    brief.maxlevel, brief.maxstring, brief.maxother = 3, 80, 80

    def value(encoded: Any) -> Any:
        return values.decode(encoded, lambda at: _Shown(f"<{_kind(manifest.tensors[at])}>"))

    def options(given: dict[Any, Any]) -> str:
        return ", ".join(f"{quoted(key)[1:-1]}={brief.repr(each)}" for key, each in given.items())

    files = files_text(manifest)
    yield f"format version {manifest.version}, world size {manifest.world_size}, {files}"
    guard = {key: each for key, each in manifest.guard.items() if key != "recent_norms"}
    yield f"guard: {options(guard)}, skipped_steps={manifest.skips[0]}"
    window = manifest.window
    yield f"window: {options(vars(window)) if window else 'none open'}"
    for index, (algorithm, encoded) in enumerate(manifest.groups):
        yield f"group {index}: {algorithm}({options(value(encoded))})"
    yield f"extra: {brief.repr(value(manifest.extra))}"
    if manifest.left_out:
        yield f"in the model, but not saved: {some_quoted(manifest.left_out)}"
    elements = sum(each.size for each in manifest.parameters)
    yield f"parameters: {len(manifest.parameters)}, with {elements:,} elements"
    rows = list(map(_row, manifest.parameters))
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _kind(record: Record) -> str:
    return f"{record.arrays.get('weight') or record.arrays['tensor']} {record.shape}"


def _row(record: Record) -> tuple[str, ...]:
    role = (
        "buffer" if record.buffer else "frozen" if record.group is None else f"group {record.group}"
    )
    role += "" if record.step is None else f", step {record.step}"
    state = ", ".join(sorted({*record.arrays, *record.tensors} - {"weight"}))
    return quoted(record.name)[1:-1], _kind(record), role, state
