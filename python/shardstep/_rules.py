"""The update rules, and the state that the core says each one keeps."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

from . import _core
from ._core import MASTER_DTYPES as MASTER_DTYPES

RULES: dict[str, type["Rule"]] = {}
STEP, PACKED, VARIANCE = "step", "packed_moments", "neuron_variance"

MOMENT_KEYS = tuple(key for key in dict.fromkeys(_core.RULE_KEYS) if key != STEP)  # Unpacked.
# These have a value for each element, and are cut as the weight is. The rest is whole on any rank.
ELEMENT_KEYS = (*MOMENT_KEYS, PACKED, *MASTER_DTYPES)
STATE_KEYS = (STEP, *ELEMENT_KEYS, VARIANCE)
# The options that say how state is stored, with their defaults. No load changes them.
FORMAT_OPTIONS = {"moments": "float32", "master_bits": 32}
# All the options that format 1 of a state dict lacks.
LATER_OPTIONS: dict[str, Any] = FORMAT_OPTIONS | {
    "cautious_decay": False,
    "normuon_beta": None,
    "normuon_axis": "outputs",
}
_LINE_OPTIONS = "normuon_axis", "transposed", "matrices", "split"


class Rule:
    """A dataclass of options, for the core's rule whose name is `_algorithm`."""

    __slots__ = ()
    _algorithm: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "_algorithm" in vars(cls):
            RULES[cls._algorithm] = cls


def options_of(rule: Any) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in fields(rule)}


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return them without the types of a configuration library or of NumPy.

    Neither a checkpoint nor `torch.load` takes those. "params" is left out.
    """
    return {key: _plain(value) for key, value in options.items() if key != "params"}


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind.__module__ == "numpy":
        return value.tolist() if hasattr(value, "tolist") else value
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        if all(_plain(each) is each for each in items):
            return value
    elif isinstance(value, str):
        return value if kind is str else str.__str__(value)
    elif kind.__module__ in ("builtins", "collections") or not isinstance(
        value, Mapping | Sequence
    ):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return (tuple if isinstance(value, tuple) else list)(map(_plain, value))


def options_among(arguments: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    return {key: arguments[key] for key in options_of(RULES[algorithm]())}


def given_or(defaults: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return defaults | {key: options[key] for key in defaults if options.get(key) is not None}


def format_of(options: Mapping[str, Any]) -> dict[str, Any]:
    return given_or(FORMAT_OPTIONS, options)


def state_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that decide which entries the state has."""
    flags = {flag: bool(options.get(flag)) for flag in _core.STATE_FLAGS}
    beta = {} if options.get("normuon_beta") is None else {"normuon_beta": 0.0}
    return format_of(options) | flags | beta


def line_options(options: Mapping[str, Any]) -> list[str]:
    """Return those that decide the shape of the variances, in a form that can be compared."""
    keys = () if options.get("normuon_beta") is None else _LINE_OPTIONS
    return [str(options.get(key)) for key in keys]


def lines_of(
    call: str, name: str, shape: Sequence[int], rule: tuple[str | None, dict[str, Any]]
) -> tuple[int, ...] | None:
    """Return the shape of a weight's variances, if it has any."""
    found = _core.lines_of(call, name, shape, rule) if line_options(rule[1]) else None
    return None if found is None else tuple(found)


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
