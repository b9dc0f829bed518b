"""The groups of the core optimizer."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from . import _core
from ._adamw import AdamW
from ._arguments import named
from ._muon import Muon
from ._rules import Rule, options_of
from ._shard import Shard
from ._types import TensorLike


class Group:
    """Named weights that share a rule. Without one they are frozen."""

    __slots__ = ("_params", "rule")

    def __init__(
        self, params: Mapping[str, TensorLike | Shard], rule: AdamW | Muon | None = None
    ) -> None:
        self._params = named("Group: the weights", params)
        self.rule = rule

    @property
    def params(self) -> Mapping[str, TensorLike | Shard]:
        """The weights by name. Read-only."""
        return MappingProxyType(self._params)

    def __repr__(self) -> str:
        return f"Group({list(self._params)}, {self.rule})"


def rules_of(call: str, groups: Sequence[Group]) -> "list[_core._Rule]":
    """Return each group's algorithm and options."""
    for index, group in enumerate(groups):
        if not isinstance(group.rule, Rule | None):
            raise _core.BadTypeError(
                f"{call}: group {index}: rule is {group.rule!r}, expected an AdamW, a Muon or None"
            )
    return [
        (group.rule._algorithm, options_of(group.rule)) if group.rule else (None, {})
        for group in groups
    ]
