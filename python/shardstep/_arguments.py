"""Checks plain arguments before they reach the core."""

import operator
from collections.abc import Mapping
from typing import Any, TypeVar

from ._core import BadTypeError, BadValueError

T = TypeVar("T")

_OFFLOADS = None, "state", "all"


def integer(subject: str, value: Any, bits: int = 31) -> int:
    """Return `value` as an int that the core can hold."""
    try:
        result = operator.index(value)
    except TypeError:
        raise BadTypeError(f"{subject} is {value!r}, expected an integer") from None
    if abs(result) >= 2**bits:
        raise BadValueError(f"{subject} is {result}, expected less than 2^{bits} in size")
    return result


def flag(subject: str, value: object) -> bool:
    """Refuse a configuration's number or string, whose truth may not be what it means."""
    if value not in (True, False, None):
        raise BadTypeError(f"{subject} is {value!r}, expected True or False")
    return bool(value)


def offload_number(value: object, most: str = "all") -> int:
    """Return the core's number for it."""
    choices = _OFFLOADS[: _OFFLOADS.index(most) + 1]
    if not isinstance(value, str | None) or value not in choices:
        raise BadValueError(
            f"Optimizer: offload is {value!r}, expected {' or '.join(map(repr, choices))}"
        )
    return choices.index(value)


def named(subject: str, given: Mapping[str, T]) -> dict[str, T]:
    """Return a copy of `given`, which `subject` describes in an error."""
    if not isinstance(given, Mapping):
        raise BadTypeError(
            f"{subject} are a {type(given).__name__}, expected a dict of names to tensors"
        )
    for name in given:
        if not isinstance(name, str):
            raise BadTypeError(f"{subject} have a name of type {type(name).__name__}, expected str")
    return dict(given)
