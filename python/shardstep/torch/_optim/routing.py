"""Sorts a model's parameters into groups for Muon and AdamW."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..._core import BadTypeError, BadValueError
from ..._rules import RULES, options_of
from .._names import unwrapped
from .careful import careful
from .roles import Role, Route, basic

_ROUTINGS = {"basic": basic, "careful": careful}
_OPTIONS = {algorithm: set(options_of(rule())) for algorithm, rule in RULES.items()}


def groups_for(
    model: nn.Module,
    adamw: Mapping[str, Any],
    overrides: Mapping[str, Mapping[str, Any]],
    routing: str,
) -> list[dict[str, Any]]:
    """Return the groups of `Muon.for_model`, without empty ones."""
    if not isinstance(model, nn.Module):
        raise BadTypeError(
            f"for_model: model is a {type(model).__name__}, expected a torch.nn.Module"
        )
    _check_keys("adamw", adamw, "adamw")
    names: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    matches = {pattern: _matching(pattern, names) for pattern in overrides}

    routes = _routes(model, routing)
    groups: dict[tuple[bool, str, Role, tuple[int, ...], str], dict[str, Any]] = {}
    for param in filter(lambda param: param.requires_grad, names):
        role, base = routes[param]
        chosen: dict[str, Any] = {}
        applied = [pattern for pattern in overrides if param in matches[pattern]]
        for pattern in applied:
            chosen.update(overrides[pattern])
        algorithm = chosen.pop("algorithm", "muon" if role < Role.EMBEDDING else "adamw")
        _check_keys(f"the override of {unwrapped(names[param][0])!r}", chosen, algorithm)
        layout = str(base) if algorithm == "muon" else ""
        if algorithm != "muon":
            base = dict(adamw if algorithm == "adamw" else {})
            if role == Role.VECTOR:
                base["weight_decay"] = 0.0
        key = (
            algorithm != "muon",
            algorithm,
            role,
            tuple(map(list(overrides).index, applied)),
            layout,
        )
        group = groups.setdefault(key, {"params": [], "algorithm": algorithm, **base, **chosen})
        group["params"].append((names[param][0], param))
    if not groups:
        raise BadValueError("for_model: the model has no parameter that requires a gradient")
    return [groups[key] for key in sorted(groups)]


def _routes(model: nn.Module, routing: str) -> dict[torch.Tensor, Route]:
    if routing not in list(_ROUTINGS):
        raise BadValueError(f"for_model: routing is {routing!r}, expected 'basic' or 'careful'")
    routes: dict[torch.Tensor, Route] = {}
    for site, route in _ROUTINGS[routing](dict(model.named_modules(remove_duplicate=False))):
        routes[site.param] = max(routes.get(site.param, route), route, key=lambda each: each.role)
    return routes


def _check_keys(subject: str, options: Mapping[str, Any], algorithm: str) -> None:
    if algorithm not in _OPTIONS:
        raise BadValueError(
            f"for_model: {subject} has algorithm {algorithm!r}, "
            f"expected {' or '.join(map(repr, RULES))}"
        )
    for key in options:
        if key not in _OPTIONS[algorithm]:
            raise BadValueError(
                f"for_model: {subject} has the option {key!r}, expected one of {algorithm}'s: "
                + ", ".join(sorted(_OPTIONS[algorithm]))
            )


def _matching(pattern: str, names: Mapping[nn.Parameter, list[str]]) -> set[nn.Parameter]:
    found = {
        param
        for param, aliases in names.items()
        if any(
            fnmatchcase(unwrapped(name), pattern) or fnmatchcase(name, pattern) for name in aliases
        )
    }
    if not found:
        raise BadValueError(f"for_model: the override {pattern!r} matches no parameter")
    return found
