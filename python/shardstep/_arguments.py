"""Checks plain arguments before they reach the core."""

import operator
from collections.abc import Mapping
from typing import Any, TypeVar

from ._core import BadTypeError, BadValueError
from ._warnings import warn

T = TypeVar("T")


def integer(subject: str, value: Any, bits: int = 31) -> int:
    """Return `value` as an int that the core can hold."""
    try:
        result = operator.index(value)
    except TypeError:
        raise BadTypeError(f"{subject} is {value!r}, expected an integer") from None
    if abs(result) >= 2**bits:
        raise BadValueError(f"{subject} is {result}, expected less than 2^{bits} in size")
    return result


def zero_flag(value: object) -> bool:
    """Return `zero` as a bool. Configuration files make it a stage or a string."""
    if value and value != 1:
        warn(f"zero is {value!r}, which counts as True and shards only the state; give a bool")
    return bool(value)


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
