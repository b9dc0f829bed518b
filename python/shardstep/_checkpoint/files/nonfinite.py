"""Finds NaNs and infinities in a checkpoint's bytes, as they pass through a buffer."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from ... import _core
from ..._errors import CheckpointError, quoted
from ..._state.record import Record
from ..._state.slots import is_of_weight

# A record's name, and an array's key.
Array: TypeAlias = tuple[str, str]


def must_be_finite(record: Record, key: str) -> bool:
    """A master counts only where it rounds to its weight, and the guard judges pending sums."""
    return record.group is not None and (
        key == "weight" or not (key == "pending" or is_of_weight(key))
    )


class Scan:
    """Gathers the arrays that are `watched` and not finite. Several threads may feed it."""

    def __init__(self, watched: Callable[[Record, str], bool] = must_be_finite) -> None:
        self.found: set[Array] = set()
        self.nans: set[Array] = set()  # Those of them that have a NaN.
        self._watched = watched

    def look(self, buffer: _core.HostBuffer, parts: Iterable[tuple[Record, str, int, int]]) -> None:
        """Each part is a record, an array's key, a size in bytes and a place in the buffer."""
        listed = [part for part in parts if self._watched(*part[:2])]
        found = buffer.nonfinite(
            [(record.arrays[key], size, at) for record, key, size, at in listed]
        )
        self.found.update([(listed[index][0].name, listed[index][1]) for index in found])
        self.nans.update([(listed[at][0].name, listed[at][1]) for at, nan in found.items() if nan])


def in_order(arrays: Iterable[Array]) -> list[Array]:
    return sorted(set(arrays), key=lambda array: (array[1] != "weight", array))


def not_finite(arrays: Iterable[Array]) -> str:
    (name, key), *rest = in_order(arrays)
    return f"{key} of {quoted(name)} {f'and {len(rest)} more are' if rest else 'is'} not finite"


def refuse_nans(arrays: Iterable[Array], consequence: str) -> None:
    if arrays := in_order(arrays):
        raise CheckpointError(f"{not_finite(arrays)} (NaN), {consequence}")


def warnings_of(arrays: set[Array], path: object) -> list[str]:
    advice = "unless that is meant, go on from an earlier checkpoint"
    return [f"{not_finite(arrays)} in {quoted(path)}; {advice}"] if arrays else []
