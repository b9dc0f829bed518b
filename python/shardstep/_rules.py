"""The update rules, and the state that the core says each one keeps."""

import functools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

from . import _core
from ._core import MASTER_DTYPES as MASTER_DTYPES

RULES: dict[str, type["Rule"]] = {}
STEP, PACKED = "step", "packed_moments"

MOMENT_KEYS = tuple(key for key in dict.fromkeys(_core.RULE_KEYS) if key != STEP)  # Unpacked.
STATE_KEYS = (STEP, *MOMENT_KEYS, PACKED, *MASTER_DTYPES)
# The options that say how state is stored, with their defaults. No load changes them.
FORMAT_OPTIONS = {"moments": "float32", "master_bits": 32}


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


def format_of(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: options[key] for key in FORMAT_OPTIONS if options.get(key) is not None}
    return FORMAT_OPTIONS | given


def state_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that decide which entries the state has."""
    return format_of(options) | {flag: bool(options.get(flag)) for flag in _core.STATE_FLAGS}


def slots_of(algorithm: str, dtype: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the dtypes of a weight's state."""
    return _core.slots_of(algorithm, dtype, state_options(options))


@functools.cache
def may_keep(dtype: str) -> set[tuple[str, str]]:
    """Return the keys and dtypes of all the state that a weight has under any rule and format."""
    formats: list[dict[str, Any]] = [{}, {"moments": "packed", "master_bits": 24}]
    slots = {slot for options in formats for slot in slots_of("adamw", dtype, options).items()}
    return slots | {(key, held) for key in MOMENT_KEYS for held in ("float32", "bfloat16")}


def tail_of(key: str) -> tuple[int, ...]:
    """Return the axes that an entry of the state has after those of its elements."""
    return (2,) if key == PACKED else ()
