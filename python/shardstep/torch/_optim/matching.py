"""Which of a state dict's groups and entries belong to which of an optimizer's."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

from .._names import given_names
from .counters import refusal
from .members import is_blank

Groups = Sequence[dict[str, Any]]
Name = tuple[str, int]  # With a count, which tells equal names apart.

_LAYOUT = "transposed", "matrices", "split"


class Source(NamedTuple):
    """Where a state dict has a parameter."""

    group: dict[str, Any]
    key: Any


class Match(NamedTuple):
    """What a state dict has for one of the optimizer's groups."""

    options: dict[str, Any] | None
    sources: list[Source | None]  # For each parameter.


def matched(
    saved: Groups, state: Mapping[Any, Any], own: Groups, frozen_at_first: Set[str]
) -> list[Match]:
    """The same names match in any order and any groups. Otherwise all goes by position.

    The dict may lack frozen parameters, and may have tensors that were never trained.
    """
    theirs, ours = _numbered(given_names(list(map(_named, saved)))), _numbered(given_names(own))
    sources = {
        name: Source(group, key)
        for names, group in zip(theirs, saved, strict=True)
        for name, key in zip(names, group["params"], strict=True)
    }
    params = dict(zip(chain(*ours), chain(*(group["params"] for group in own)), strict=True))
    lacked, spare = params.keys() - sources.keys(), sources.keys() - params.keys()
    named = all("param_names" in group for group in own if group["params"])
    if (not lacked and not spare) or (
        named
        and len(lacked) < len(params)
        and all(name[0] in frozen_at_first or not params[name].requires_grad for name in lacked)
        and all(is_blank(state.get(sources[name].key, {})) for name in spare)
    ):
        empty = (group for group in saved if not group["params"])
        found = [list(map(sources.get, names)) for names in ours]
        return [
            Match(_options(each, state, group) if each else next(empty, None), each)
            for each, group in zip(found, own, strict=True)
        ]
    sizes = [[len(group["params"]) for group in each] for each in (saved, own)]
    if sizes[0] != sizes[1]:
        raise refusal(f"the groups have {sizes[0]} parameters, expected {sizes[1]}")
    for ours_at, theirs_at in zip(chain(*ours), chain(*theirs), strict=True):
        if ours_at != theirs_at and ours_at in sources:
            raise refusal(
                f"not all names are the saved ones, and by position {json.dumps(ours_at[0])} would "
                f"get the state of {json.dumps(theirs_at[0])}; give the dict's param_names the "
                "new names, or delete them to match by position"
            )
    return [Match(group, [Source(group, key) for key in group["params"]]) for group in saved]


def _options(
    sources: Sequence[Source | None], state: Mapping[Any, Any], own: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the saved group that most of a group's parameters come from."""
    listed = [each for each in sources if each and each.group.keys() != {"params"}]
    algorithm = own.get("algorithm")
    alike = [each for each in listed if each.group.get("algorithm", algorithm) == algorithm]
    groups = [each.group for each in listed if state.get(each.key)] or [it.group for it in alike]
    for key in _LAYOUT:
        if len({str(group[key]) for group in groups if key in group}) > 1:
            raise refusal(
                f"parameters that are in one group here were saved with different values of "
                f"{key}; use the routing and the overrides that the run was saved with"
            )
    counts = Counter(map(id, groups))
    return max(groups, key=lambda group: counts[id(group)], default=None)


def _named(group: dict[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint makes names the keys, and reorders them but not param_names."""
    by_name = all(isinstance(key, str) for key in group["params"])
    return {**group, "param_names": group["params"]} if by_name else group


def _numbered(groups: list[list[str]]) -> list[list[Name]]:
    seen = Counter[str]()

    def numbered(name: str) -> Name:
        seen[name] += 1
        return name, seen[name]

    return [list(map(numbered, names)) for names in groups]
