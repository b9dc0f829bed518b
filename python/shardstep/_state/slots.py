"""The entries of a parameter's state, as the core describes them. No Python names their keys."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from .. import _core
from .._rules import Rules


class Slot(NamedTuple):
    key: str
    dtype: str
    # Only state for each element is cut as the weight is. The rest is whole on every rank.
    extent: Literal["count", "elements", "lines"]
    axes: tuple[int, ...]  # Those after the elements', or else all.
    narrows: bool  # Whether it may be a bfloat16.
    starts_as_weight: bool  # Otherwise it starts as zeros.
    completes: str | None  # For a master, the dtype of the weight that it adds bits to.
    replaces: tuple[str, ...]  # The keys that hold the same in the default format.

    @property
    def is_paired(self) -> bool:
        """Whether each element has two bytes on a last axis, which a file stores as one value."""
        return self.extent == "elements" and bool(self.axes)

    @property
    def stored_dtype(self) -> str:
        return "uint16" if self.is_paired else self.dtype

    def shape(self, elements: tuple[int, ...]) -> tuple[int, ...]:
        return (*elements, *self.axes) if self.extent == "elements" else self.axes

    def can_be(self, stored_dtype: str, weight_dtype: str) -> bool:
        """Whether a weight of that dtype has it in that dtype, under any format."""
        known = stored_dtype == self.stored_dtype or (self.narrows and stored_dtype == "bfloat16")
        return known and self.completes in (None, weight_dtype)


class Filling(NamedTuple):
    """For `_core.fill_state`, which gives each live tensor its saved values, or its first ones."""

    name: str
    live: Mapping[str, Any]  # A check needs only the keys, and has None for each tensor.
    region: _core.Region
    saved: Mapping[str, Any]  # In any format, dtype and layout, on any device.
    saved_region: _core.Region
    steps: int
    weight: Any
    weight_region: _core.Region


# Those of every rule and format.
SLOTS = {spec[0]: Slot(*spec) for spec in _core.SLOTS}
(STEP,) = (key for key, slot in SLOTS.items() if slot.extent == "count")


def is_of_weight(key: str) -> bool:
    """Whether a record's array of that key is the weight, or its master."""
    return key == "weight" or (key in SLOTS and SLOTS[key].completes is not None)


class SlotTable:
    """The slots that weights have under these rules. Many weights of a model are alike."""

    def __init__(self, call: str, rules: Rules) -> None:
        self.rules, self._call = rules, call
        self._known: dict[object, dict[str, Slot]] = {}

    def of(
        self, group: int, dtype: str, shape: tuple[int, ...] | None = None, name: str = ""
    ) -> dict[str, Slot]:
        """Without a shape, a slot for lines has no axes. With one, the rule must suit it."""
        if (key := (group, dtype, shape)) not in self._known:
            specs = _core.slots_of(self._call, name, self.rules[group], dtype, shape)
            self._known[key] = {spec[0]: Slot(*spec) for spec in specs}
        return self._known[key]
