"""The update rules, and the state that the core says each one keeps."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

from ._core import MASTER_SLOTS, RULE_SLOTS

RULES: dict[str, type["Rule"]] = {}
STEP = "step"

_SLOTS = [slot for slots in RULE_SLOTS.values() for slot in slots]
MASTER_DTYPES = {key: dtype for key, dtype, _ in MASTER_SLOTS.values()}
STATE_KEYS = (*dict.fromkeys(key for key, _, _ in _SLOTS), *MASTER_DTYPES)
STATE_OPTIONS = [option for _, _, option in _SLOTS if option]  # These decide which keys there are.


class Rule:
    """A dataclass of options, for the core's rule whose name is `_algorithm`."""

    __slots__ = ()
    _algorithm: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "_algorithm" in vars(cls):
            RULES[cls._algorithm] = cls


def options_of(rule: Any) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in fields(rule)}


def options_among(arguments: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    return {key: arguments[key] for key in options_of(RULES[algorithm]())}


def slots_of(algorithm: str | None, dtype: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the dtypes of a weight's state; without `algorithm`, all that it may have kept."""
    slots = _SLOTS
    if algorithm is not None:
        slots = [slot for slot in RULE_SLOTS[algorithm] if not slot[2] or options.get(slot[2])]
    masters = [MASTER_SLOTS[dtype]] if dtype in MASTER_SLOTS else []
    return {key: held for key, held, _ in [*slots, *masters]}
