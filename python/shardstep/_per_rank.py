"""Marks the part of a checkpoint's `extra` that each rank has for itself."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class PerRank:
    """In `save`'s `extra`: `load` gives a list of all the saving ranks' values, in rank order.

    Every rank puts one in the same place. The list is the same at any world size.
    """

    __module__ = "shardstep"

    value: Any
