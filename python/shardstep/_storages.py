"""The core keeps a torch weight's storage alive, but torch can still move or free its memory."""

import json
from collections.abc import Iterable
from operator import methodcaller
from typing import Any

from ._core import BadValueError
from ._group import Group
from ._shard import Shard

_address = methodcaller("data_ptr")


class Storages:
    def __init__(self, groups: Iterable[Group]) -> None:
        self._owners: list[tuple[Group, str]] = []
        self._views: list[Any] = []
        for group in groups:
            for name, given in group.params.items():
                weight: Any = given.local if isinstance(given, Shard) else given
                if hasattr(weight, "untyped_storage"):
                    self._owners.append((group, name))
                    self._views.append(weight.detach())
        self._addresses = list(map(_address, self._views))

    def check(self, call: str) -> None:
        """Raise if a trained weight is no longer where the core would write."""
        if (found := list(map(_address, self._views))) == self._addresses:
            return
        for (group, name), now, before in zip(self._owners, found, self._addresses, strict=True):
            if now != before and group.rule is not None:
                raise BadValueError(
                    f"{call}: the storage of weight {json.dumps(name)} has moved or been freed, as "
                    "by resize_ or share_memory_; make a new optimizer, or use shardstep.torch"
                )
