"""The update rules, and their options."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, TypeAlias

from ._core import RATE_KEYS

# Each group's algorithm and options.
Rules: TypeAlias = Sequence[tuple[str, dict[str, Any]]]

RULES: dict[str, type["Rule"]] = {}
# The options that say how state is stored, with their defaults. No load changes them.
FORMAT_OPTIONS = {"moments": "float32", "master_bits": 32}
# Muon's options that say which matrices a weight holds.
LAYOUT_OPTIONS = "transposed", "matrices", "split"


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

    Neither a checkpoint nor `torch.load` takes those. A group's parameters are left out.
    """
    listed = "params", "param_names"
    return {key: _plain(value) for key, value in options.items() if key not in listed}


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in (float, bool, int):
        return value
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


def without_rates(group: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that may change from step to step."""
    return {key: value for key, value in group.items() if key not in RATE_KEYS}
