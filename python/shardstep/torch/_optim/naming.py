"""Which of a state dict's entries belong to which parameters. A dict need not have their names."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from ..._core import BadValueError
from .._names import given_names
from .entries import is_blank

Groups = Sequence[dict[str, Any]]
Name = tuple[str, int]  # With a count, which tells equal names apart.


class Source(NamedTuple):
    """Where a state dict has a parameter."""

    group: int
    key: Any


def sources_of(
    saved: Groups, state: Mapping[Any, Any], own: Groups, frozen_at_first: Set[str]
) -> dict[int, Source]:
    """By each parameter's id. The same names match in any order and groups; else positions do.

    The dict may lack frozen parameters, and may have tensors that were never trained.
    """
    places = [Source(at, key) for at, group in enumerate(saved) for key in group["params"]]
    sources = dict(zip(_numbered(list(map(_named, saved))), places, strict=True))
    params = dict(zip(_numbered(own), (p for group in own for p in group["params"]), strict=True))
    lacked, spare = params.keys() - sources.keys(), sources.keys() - params.keys()
    named = all("param_names" in group for group in own if group["params"])
    if (not lacked and not spare) or (
        named
        and len(lacked) < len(params)
        and all(name[0] in frozen_at_first or not params[name].requires_grad for name in lacked)
        and all(is_blank(state.get(sources[name].key, {})) for name in spare)
    ):
        return {id(params[name]): sources[name] for name in reversed(params) if name in sources}
    sizes = [[len(group["params"]) for group in each] for each in (saved, own)]
    if sizes[0] != sizes[1]:
        raise BadValueError(f"the groups have {sizes[0]} parameters, expected {sizes[1]}")
    for ours, theirs in zip(params, sources, strict=True):
        if ours != theirs and ours in sources:
            raise BadValueError(
                f"not all names are the saved ones, and by position {json.dumps(ours[0])} would "
                f"get the state of {json.dumps(theirs[0])}; give the dict's param_names the "
                "new names, or delete them to match by position"
            )
    return dict(zip(map(id, reversed(params.values())), reversed(places), strict=True))


def _named(group: dict[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint makes names the keys, and reorders them but not param_names."""
    by_name = all(isinstance(key, str) for key in group["params"])
    return {**group, "param_names": group["params"]} if by_name else group


def _numbered(groups: Groups) -> list[Name]:
    seen, found = Counter[str](), []
    for name in (name for names in given_names(groups) for name in names):
        seen[name] += 1
        found.append((name, seen[name]))
    return found
