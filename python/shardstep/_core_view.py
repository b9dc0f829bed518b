"""The core optimizer, as checkpoints see it."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._checkpoint.format.manifest import Record
from ._communicator import Communicator
from ._errors import quoted
from ._group import Group, rules_of
from ._guarded import Guarded
from ._rules import plain_options
from ._shard import Shard, part_of
from ._state.view import Groups, LiveParam, OptimizerView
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

    def groups(self) -> Groups:
        rules = rules_of(self.call, self._groups)
        return [(name, plain_options(options)) for name, options in rules if name]

    def has_changed(self) -> bool:
        return not self.core.fits(self.call, rules_of(self.call, self._groups))

    def refresh(self, saved: Sequence[Record], expected: bool) -> None:
        if expected:
            self.core.expect_change()
        rules = rules_of(self.call, self._groups)
        self.core.refresh((self.call, rules, self.owner._guard(), None, self.stream))

    def members(self, saved: Sequence[Record] = ()) -> list[LiveParam]:
        members: dict[str, LiveParam] = {}
        seen: set[int] = set()
        trained, ruled = set(self.core.trained()), 0
        for group in self._groups:
            for name, weight in group.params.items():
                if name in members or (
                    name not in trained and (id(weight) in seen or self.core.state(name))
                ):
                    continue  # It repeats another.
                seen.add(id(weight))
                members[name] = self._member(name, weight)
                members[name].read_record(self.core, name, ruled if name in trained else None)
            ruled += group.rule is not None
        return list(members.values())

    def empty(self, shape: tuple[int, ...], dtype: str, device: str) -> TensorLike:
        return _core.zeros(shape, dtype, device)

    def rules(self, groups: Groups) -> list[tuple[str | None, dict[str, Any]]]:
        rules, saved = rules_of(self.call, self._groups), iter(groups)
        for _, options in (rule for rule in rules if rule[0]):
            known = (item for item in next(saved)[1].items() if item[0] in options)
            options.update((key, _without_tensors(value)) for key, value in known)
        return rules

    def adopt(self, groups: Groups, frozen: Sequence[LiveParam]) -> None:
        given: dict[int, dict[str, Any]] = {}
        ruled = [group for group in self._groups if group.rule]
        for group, (_, own), (_, saved) in zip(ruled, self.groups(), groups, strict=True):
            options = {
                key: value if value is own[key] else _without_tensors(value)
                for key, value in self.kept_in_place(own, saved).items()
                if key in own
            }
            # A rule is changed in place, unless groups that share it were saved with other values.
            if repr(given.setdefault(id(group.rule), options)) != repr(options):
                group.rule = copy.copy(group.rule)
            for key, value in options.items():
                setattr(group.rule, key, value)

    def _member(self, name: str, weight: TensorLike | Shard) -> LiveParam:
        if not isinstance(weight, Shard):
            elements = self.elements(name, weight)
            return LiveParam(name, elements, elements.shape, None)
        elements = self.elements(name, weight.local)
        # The core does not look at a frozen shard.
        part = part_of(self.call, weight)
        region = _core.Region(part, self.call, f"weight {quoted(name)}")
        if region.size > math.prod(elements.shape):
            raise _core.BadValueError(
                f"{self.call}: weight {quoted(name)} is a shard from {part[1]} to {part[2]}, "
                f"expected an interval within its local shape {elements.shape}"
            )
        return LiveParam(name, elements, part[0], region)


def _without_tensors(value: Any) -> Any:
    """Our own tensors do not read as numbers, as torch's do."""
    if isinstance(value, _core.Tensor):
        array = np.asarray(value)
        return array.item() if array.size == 1 else array.tolist()
    return type(value)(map(_without_tensors, value)) if type(value) in (list, tuple) else value
