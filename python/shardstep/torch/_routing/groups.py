"""Sorts a model's parameters into groups for Muon and AdamW."""

import glob
import weakref
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import BadTypeError, BadValueError
from ..._rules import LAYOUT_OPTIONS, RULES, Rules, options_of
from .._names import listed_once, unwrapped
from .careful import careful
from .roles import Role, Route, basic, from_elsewhere

_ROUTINGS = {"careful": careful, "basic": basic}
_OPTIONS = {algorithm: set(options_of(rule())) for algorithm, rule in RULES.items()}


class Routing(NamedTuple):
    """What `for_model` knew, for a load that finds other rules than the optimizer's."""

    model: "weakref.ref[nn.Module] | None"
    rules: Rules

    def cure(self, saved: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> str:
        """Say what gives each name its saved algorithm, which comes with its group's options."""
        if self.model is None:
            return ""
        listed = listed_once([group for _, group in self.rules])
        own = {name: listed[name] for name in saved if name in listed}
        for routing in _ROUTINGS:
            routes = {} if (model := self.model()) is None else _routes(model, routing)
            usual = {name: _algorithm_for(routes[p]) for name, (p, _) in own.items() if p in routes}
            if usual == {name: saved[name][0] for name in own}:
                return f'; give for_model routing="{routing}"'
        overrides = {
            glob.escape(name): {"algorithm": saved[name][0]}
            | {key: saved[name][1][key] for key in LAYOUT_OPTIONS if saved[name][1].get(key)}
            for name, (_, group) in own.items()
            if self.rules[group][0] != saved[name][0]
        }
        return f"; add to for_model overrides={overrides}"


def groups_for(
    model: nn.Module,
    adamw: Mapping[str, Any] | None,
    overrides: Mapping[str, Mapping[str, Any]],
    routing: str,
    decayed: Iterable[torch.Tensor] | None,
) -> list[dict[str, Any]]:
    """Return the groups of `Muon.for_model`, or without `adamw` those of `AdamW.for_model`.

    Those that hold only frozen parameters come last.
    """
    if not isinstance(model, nn.Module):
        raise BadTypeError(
            f"for_model: model is a {type(model).__name__}, expected a torch.nn.Module"
        )
    _check_keys("adamw", adamw or {}, "adamw")
    names: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    matches = {pattern: _matching(pattern, names) for pattern in overrides}

    routes, borrowed = _routes(model, routing), from_elsewhere(model)
    usual = (param for param, route in routes.items() if route.role != Role.VECTOR)
    decaying = set(usual if decayed is None else decayed)
    if decayed is not None and not decaying <= names.keys():
        raise BadValueError("for_model: decayed holds something that is no parameter of the model")
    groups: dict[tuple[bool, str, bool, Role, tuple[int, ...], str], dict[str, Any]] = {}
    for param in (param for param in names if param not in borrowed):
        role, base = routes[param]
        if adamw is None or role == Role.VECTOR:
            role = Role.EMBEDDING if param in decaying else Role.VECTOR
        chosen: dict[str, Any] = {}
        applied = [pattern for pattern in overrides if param in matches[pattern]]
        for pattern in applied:
            chosen.update(overrides[pattern])
        algorithm = chosen.pop("algorithm", _algorithm_for(Route(role, base)))
        if not param.requires_grad:  # A pattern that is meant for trained ones may match it too.
            chosen = {k: v for k, v in chosen.items() if k in _OPTIONS.get(algorithm, ())}
        _check_keys(f"the override of {unwrapped(names[param][0])!r}", chosen, algorithm)
        layout = str(base) if algorithm == "muon" else ""
        if algorithm != "muon":
            base = dict(adamw or {}) if algorithm == "adamw" else {}
        if param not in decaying and (algorithm != "muon" or decayed is not None):
            base = {**base, "weight_decay": 0.0}
        key = (
            algorithm != "muon",
            algorithm,
            param not in decaying,
            role,
            tuple(map(list(overrides).index, applied)),
            layout,
        )
        named = {} if adamw is None and algorithm == "adamw" else {"algorithm": algorithm}
        group = groups.setdefault(key, {"params": [], **named, **base, **chosen})
        group["params"].append((names[param][0], param))
    if not groups:
        raise BadValueError("for_model: the model has no parameter to train")
    trains = {key: any(p.requires_grad for _, p in it["params"]) for key, it in groups.items()}
    return [groups[key] for key in sorted(groups, key=lambda key: (not trains[key], key))]


def _algorithm_for(route: Route) -> str:
    return "muon" if route.role < Role.EMBEDDING else "adamw"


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
