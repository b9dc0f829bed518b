"""A save's `extra`: rank 0's, with a list of all ranks' values in place of each `PerRank`."""

from collections.abc import Iterator
from typing import Any

from .._per_rank import PerRank
from .errors import CheckpointError
from .values import DEEPEST, Encoder, with_tensors


class Extra:
    """`encoder` takes rank 0's tensors. `tensors` are those in this rank's own values."""

    def __init__(self, extra: object, rank: int, encoder: Encoder) -> None:
        own, self._lists = Encoder(), dict[str, list[Any]]()
        self.values: dict[str, Any] = {}  # This rank's, encoded, by their places.
        for place, depth, marked in _marked(extra, "extra", ()):
            self.values[place] = own.encode(marked.value, f"{place}.value", depth + 1)
            self._lists[place] = encoder.per_rank.setdefault(id(marked), [])
        self.tensors = own.tensors
        self.encoded = encoder.encode(extra if rank == 0 else None, "extra")

    def join(self, values: list[dict[str, Any]], bases: list[int]) -> None:
        """Fill in all ranks' `values`, whose tensors begin at those positions in the manifest."""
        for rank, each in enumerate(values):
            for place in sorted(each.keys() ^ values[0].keys()):
                has, lacks = (rank, 0) if place in each else (0, rank)
                raise CheckpointError(
                    f"{place} is a PerRank on rank {has} but not on rank {lacks}, "
                    "expected one in the same place on every rank"
                )
        for place, listed in self._lists.items():
            listed[:] = [
                with_tensors(each[place], base.__add__)
                for each, base in zip(values, bases, strict=True)
            ]


def _marked(value: Any, place: str, around: tuple[int, ...]) -> Iterator[tuple[str, int, PerRank]]:
    """The rest of another rank's `extra` is not saved, and so may be anything."""
    if type(value) is PerRank:
        yield place, len(around), value
    elif isinstance(value, dict | list | tuple) and id(value) not in around:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items if len(around) <= DEEPEST else ():
            if isinstance(item, dict | list | tuple | PerRank):
                yield from _marked(item, f"{place}[{key!r}]", (*around, id(value)))
