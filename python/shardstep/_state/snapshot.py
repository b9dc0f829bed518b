"""What was saved of an optimizer, as the loader sees it. Each encoding has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from .._core import BadTypeError, BadValueError
from .guard import SavedGuard
from .record import Interval, LiveParam, Record
from .slots import Slot, SlotTable, is_of_weight

Pairs: TypeAlias = Sequence[tuple[LiveParam, Record]]


class Parts(NamedTuple):
    """What a load is to restore."""

    weights: bool = True  # With their masters.
    state: bool = True  # With the step counts, the guard's counters and the window.
    options: bool = True  # The groups' and the guard's.

    @classmethod
    def named(cls, given: object) -> "Parts":
        expected = "expected some of 'weights', 'state' and 'options'"
        if not isinstance(given, Iterable):
            raise BadTypeError(f"load: parts is {given!r}, {expected}")
        names = [given] if isinstance(given, str) else list(given)
        for name in names:
            if name not in cls._fields:
                raise BadValueError(f"load: parts has {name!r}, {expected}")
        return cls(*(name in names for name in cls._fields))

    def restore(self, key: str) -> bool:
        return self.weights if is_of_weight(key) else self.state


class Snapshot(ABC):
    records: Sequence[Record]
    groups: Sequence[tuple[str | None, dict[str, Any]]]  # Without an algorithm, nothing is known.
    guard: SavedGuard
    # For a group here that no parameter leads to a saved group: the one to take options from.
    idle_groups: Mapping[int, int]
    lists_frozen = True  # Whether it has the parameters that were frozen under `for_model`.
    left_out: Sequence[str] = ()  # The saved model's tensors that it lacks.

    @abstractmethod
    def refusing(self) -> AbstractContextManager[None]:
        """Around the checks, whose errors give only the cause."""

    @abstractmethod
    def telling_apart(self, group: int) -> dict[str, Any]:
        """Return the options that must be equal in saved groups which are one group here."""

    @abstractmethod
    def slots(self, record: Record) -> dict[str, Slot]:
        """Return the record's state, in the dtypes and shapes that it was saved in."""

    def interval(self, record: Record) -> Interval | None:
        """Return which elements it has the state of, if not all."""
        return None

    @abstractmethod
    def check(self, params: Sequence[LiveParam], pairs: Pairs, table: SlotTable) -> None:
        """Raise if `copy` would, once the parameters have the table's slots."""

    @abstractmethod
    def copy(self, pairs: Pairs) -> None:
        """Write the saved values into the live tensors."""
