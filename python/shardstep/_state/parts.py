"""What a load is to restore."""

from collections.abc import Iterable
from typing import NamedTuple

from .._core import BadTypeError, BadValueError


class Parts(NamedTuple):
    weights: bool  # With their masters.
    state: bool  # With the step counts, the guard's counters and the window.
    options: bool  # The groups' and the guard's.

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
