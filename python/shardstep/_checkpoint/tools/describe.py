"""What `shardstep inspect` prints."""

import reprlib
from collections.abc import Iterator
from typing import Any

import msgspec

from ..._core import size_text
from ..._errors import quoted, some_quoted
from ..._state.record import Record
from ..format import values
from ..format.manifest import Manifest


class _Shown(str):
    """Stands for a tensor in a value."""

    def __repr__(self) -> str:
        return str(self)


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
    guard = msgspec.to_builtins(manifest.guard)
    always = {key: guard[key] for key in ("max_grad_norm", "nonfinite", "loss_scale")}
    given = {key: guard[key] for key in ("good_steps", "spike_sigmas") if guard[key] is not None}
    yield f"guard: {options(always | given)}, skipped_steps={guard['skipped_steps']}"
    window = guard["window"] and {key: guard["window"][key] for key in ("count", "micro_batches")}
    yield f"window: {options(window) if window else 'none open'}"
    for index, group in enumerate(manifest.groups):
        yield f"group {index}: {group.algorithm}({options(value(group.options))})"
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
