"""The last groups of `for_model`, which hold only parameters that were frozen when it was called.

Runs that were stored before `for_model` listed frozen parameters lack these groups, and
torch.distributed.checkpoint refuses a stored run over one missing key. So in a state dict that it
asks for, their options go inside a key that every run has: that is format 3.
"""

import json
from collections.abc import Sequence, Set
from typing import Any

import torch

from .._names import given_names, unwrapped
from .counters import FORMAT

Groups = Sequence[dict[str, Any]]


def take_out(packed: dict[str, Any], frozen_at_first: Set[str]) -> None:
    groups, carried = packed["param_groups"], []
    for index, names in reversed(list(enumerate(given_names(groups)))):
        if index and names and frozen_at_first >= set(names):
            options = {key: each for key, each in groups[index].items() if _is_number(each)}
            carried.append({"names": names, "options": options})
            if index == len(groups) - 1 and packed["state"].keys().isdisjoint(groups[-1]["params"]):
                groups.pop()
    if carried:
        # As text, because torch makes a key of each item of a list.
        groups[0][FORMAT] = json.dumps([3, groups[0][FORMAT], carried], default=float)


def put_back(groups: list[dict[str, Any]], own: Groups) -> list[dict[str, Any]]:
    """Return a dict's groups in format 1 or 2."""
    marked = next((group for group in groups if str(group.get(FORMAT)).startswith("[3,")), None)
    if marked is None:
        return groups
    _, marked[FORMAT], carried = json.loads(marked[FORMAT])
    models = dict(zip(map(tuple, given_names(own)), own, strict=True))
    for each in carried:
        if model := models.get(tuple(each["names"])):
            # torch's `set_state_dict` lists the group too, with no options or the present ones.
            listed = next((it for it in groups if _are(it["params"], each["names"])), {})
            groups = [it for it in groups if it is not listed]
            options = {key: _like(model.get(key), it) for key, it in each["options"].items()}
            groups.append(
                {**model, **listed, **options, "params": listed.get("params") or each["names"]}
            )
    return groups


def _are(keys: Sequence[object], names: Sequence[str]) -> bool:
    return {unwrapped(str(key)) for key in keys} == set(names)


def _is_number(value: object) -> bool:
    """Whether a scheduler may change it."""
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _like(model: object, value: Any) -> Any:
    if isinstance(model, torch.Tensor):
        return torch.full_like(model, value)
    return tuple(value) if isinstance(value, list) else value
