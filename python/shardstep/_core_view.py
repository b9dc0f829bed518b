"""The core optimizer, as saving and loading see it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _core
from ._communicator import Communicator
from ._errors import quoted
from ._group import Group, rules_of
from ._guarded import Guarded
from ._rules import Rules, plain_options
from ._shard import Shard, part_of
from ._state.record import LiveParam, Record
from ._state.view import OptimizerView
from ._types import StreamLike, TensorLike


class CoreView(OptimizerView):
    def __init__(
        self,
        call: str,
        owner: Guarded,
        groups: Sequence[Group],
        comm: Communicator | None,
        stream: StreamLike,
    ) -> None:
        super().__init__(call, owner, comm, stream)
        self._groups = groups
        self.device = self.core.device()

    def groups(self) -> Rules:
        rules = rules_of(self.call, self._groups)
        return [(name, plain_options(options)) for name, options in rules if name]

    def has_changed(self) -> bool:
        return not self.core.fits(self.call, rules_of(self.call, self._groups))

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        if expected:
            self.core.expect_change()
        rules = rules_of(self.call, self._groups)
        self.core.refresh((self.call, rules, self.owner._guard(), None, self.stream))

    def params(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        found: dict[str, LiveParam] = {}
        trained, seen, ruled = set(self.core.trained()), set[int](), 0
        for group in self._groups:
            for name, weight in group.params.items():
                repeats = name not in trained and (id(weight) in seen or self.core.state(name))
                if name not in found and not repeats:
                    seen.add(id(weight))
                    found[name] = self._live(name, weight, ruled if name in trained else None)
            ruled += group.rule is not None
        return list(found.values())

    def read_state(self, live: LiveParam) -> None:
        live.state = self.core.state(live.name)
        live.interval = None if live.shard else self.core.state_interval(live.name)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> TensorLike:
        return _core.zeros(shape, dtype, device)

    def rules(self, saved: Sequence[Mapping[str, Any]]) -> "list[_core._Rule]":
        rules = rules_of(self.call, self._groups)
        for (_, own), options in zip((it for it in rules if it[0]), saved, strict=True):
            own.update((key, _without_tensors(options[key])) for key in own.keys() & options.keys())
        return rules

    def adopt(self, saved: Sequence[Mapping[str, Any]]) -> None:
        given: dict[int, dict[str, Any]] = {}
        ruled = [group for group in self._groups if group.rule]
        for group, (_, own), loaded in zip(ruled, self.groups(), saved, strict=True):
            options = {
                key: value if value is own[key] else _without_tensors(value)
                for key, value in self.kept_in_place(own, loaded).items()
                if key in own
            }
            # A rule is changed in place, unless groups that share it were saved with other values.
            if repr(given.setdefault(id(group.rule), options)) != repr(options):
                group.rule = copy.copy(group.rule)
            for key, value in options.items():
                setattr(group.rule, key, value)

    def _live(self, name: str, weight: TensorLike | Shard, group: int | None) -> LiveParam:
        own = self.elements(name, weight.local if isinstance(weight, Shard) else weight)
        live = LiveParam(name, own.shape, {"weight": own.dtype}, group, weight=own, core_name=name)
        if isinstance(weight, Shard):  # The core does not look at a frozen one.
            part = part_of(self.call, weight)
            live.shape, live.shard = (
                part[0],
                _core.Region(part, self.call, f"weight {quoted(name)}"),
            )
            if live.shard.size > math.prod(own.shape):
                raise _core.BadValueError(
                    f"{self.call}: weight {quoted(name)} is a shard from {part[1]} to {part[2]}, "
                    f"expected an interval within its local shape {own.shape}"
                )
        return live


def _without_tensors(value: Any) -> Any:
    """Our own tensors do not read as numbers, as torch's do."""
    if isinstance(value, _core.Tensor):
        array = np.asarray(value)
        return array.item() if array.size == 1 else array.tolist()
    return type(value)(map(_without_tensors, value)) if type(value) in (list, tuple) else value
