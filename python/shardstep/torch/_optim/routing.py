"""Sorts a model's parameters into groups for Muon and AdamW."""

import re
from collections.abc import Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ..._core import BadTypeError, BadValueError
from ..._rules import RULES, options_of
from .._names import unwrapped
from .._vocab import VocabParallelEmbedding

_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "output", "unembed"}
_TABLE_NAME = re.compile(
    r"(^|_)(emb|embeds?|embeddings?|pos|position|positional|table|w[pt]e)(_|$)"
)
_VECTOR_NAME = re.compile(r"bias$|^A_log$")  # The second is a state-space model's decay rates.
_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_CONVOLUTIONS = [getattr(nn, f"{kind}{n}d") for kind in ("Conv", "ConvTranspose") for n in "123"]
_OPTIONS = {algorithm: set(options_of(rule())) for algorithm, rule in RULES.items()}


class _Role(IntEnum):
    """In the order of the groups. A tied weight takes the last of its roles."""

    MATRIX = 0
    TRANSPOSED = 1
    CONVOLUTION = 2
    STACK = 3
    EMBEDDING = 4
    VECTOR = 5


_ROLE_OPTIONS: dict[_Role, dict[str, Any]] = {
    _Role.TRANSPOSED: {"transposed": True},
    _Role.CONVOLUTION: {"matrices": "flatten"},
    _Role.STACK: {"matrices": "batch"},
}


def groups_for(
    model: nn.Module, adamw: Mapping[str, Any], overrides: Mapping[str, Mapping[str, Any]]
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

    roles = _roles(model)
    groups: dict[tuple[bool, str, _Role, tuple[int, ...]], dict[str, Any]] = {}
    for param in filter(lambda param: param.requires_grad, names):
        role = roles[param]
        chosen: dict[str, Any] = {}
        applied = [pattern for pattern in overrides if param in matches[pattern]]
        for pattern in applied:
            chosen.update(overrides[pattern])
        algorithm = chosen.pop("algorithm", "muon" if role < _Role.EMBEDDING else "adamw")
        _check_keys(f"the override of {unwrapped(names[param][0])!r}", chosen, algorithm)
        if algorithm == "muon":
            base = _ROLE_OPTIONS.get(role, {})
        else:
            base = dict(adamw if algorithm == "adamw" else {})
            if role == _Role.VECTOR:
                base["weight_decay"] = 0.0
        key = algorithm != "muon", algorithm, role, tuple(map(list(overrides).index, applied))
        group = groups.setdefault(key, {"params": [], "algorithm": algorithm, **base, **chosen})
        group["params"].append((names[param][0], param))
    if not groups:
        raise BadValueError("for_model: the model has no parameter that requires a gradient")
    return [groups[key] for key in sorted(groups)]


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


def _is_a(module: nn.Module, *classes: type) -> bool:
    """As isinstance, but also for a scripted module, which keeps only its class's name."""
    return isinstance(module, classes) or _kind(module) in [each.__name__ for each in classes]


def _kind(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def _roles(model: nn.Module) -> dict[torch.Tensor, _Role]:
    modules = dict(model.named_modules(remove_duplicate=False))
    in_head = {param for head in _heads(modules) for param in head.parameters()}
    roles: dict[torch.Tensor, _Role] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        path, _, leaf = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name).rpartition(
            "."
        )
        if isinstance(modules[path], nn.ParameterDict | nn.ParameterList):
            leaf = f"{path.rpartition('.')[2]}_{leaf}"
        role = _role_of(param, leaf, modules[path], param in in_head)
        roles[param] = max(role, roles.get(param, role))
    return roles


def _role_of(param: torch.Tensor, leaf: str, owner: nn.Module, in_head: bool) -> _Role:
    if param.ndim < 2 or _VECTOR_NAME.search(leaf) or re.search(r"Norm(\dd)?$", _kind(owner)):
        return _Role.VECTOR
    if in_head or _is_a(owner, nn.Embedding, nn.EmbeddingBag, VocabParallelEmbedding):
        return _Role.EMBEDDING
    if sum(size > 1 for size in param.shape) < 2:
        return _Role.VECTOR
    if _TABLE_NAME.search(leaf):
        return _Role.EMBEDDING
    if _is_a(owner, *_CONVOLUTIONS) or param.ndim > 3:
        return _Role.CONVOLUTION
    if param.ndim == 3:
        return _Role.STACK
    # Hugging Face's Conv1D is a linear layer stored as (inputs, outputs).
    return _Role.TRANSPOSED if _kind(owner) == "Conv1D" else _Role.MATRIX


def _heads(modules: Mapping[str, nn.Module]) -> set[nn.Module]:
    """The declared output layers, else those tied or named as one, else the last linear layer."""
    getters = [getattr(module, "get_output_embeddings", None) for module in modules.values()]
    if declared := {getter() for getter in getters if callable(getter)} - {None}:
        return declared

    def in_block(path: str, keyed_too: bool = False) -> bool:
        stacks = _CONTAINERS if keyed_too else (nn.ModuleList, nn.Sequential)
        parts = path.split(".")
        chain = [modules[".".join(parts[:end])] for end in range(len(parts))]
        return any(
            _is_a(outer, *stacks) and not _is_a(inner, *_CONTAINERS)
            for outer, inner in pairwise(chain)
        )

    def last_linear(inside: nn.Module) -> list[nn.Module]:
        return [module for module in inside.modules() if _is_a(module, nn.Linear)][-1:]

    tables = {
        param
        for module in modules.values()
        if _is_a(module, nn.Embedding, VocabParallelEmbedding)
        for param in module.parameters()
    }
    linears = {path: module for path, module in modules.items() if _is_a(module, nn.Linear)}
    evident = {module for module in linears.values() if tables.intersection(module.parameters())}
    for path, module in modules.items():
        if path.rpartition(".")[2] in _HEAD_NAMES and not in_block(path):
            evident.update(last_linear(module))
    # A pipeline's stage keeps its blocks in a ModuleDict, and None for a head that it lacks.
    headless = any(getattr(modules[""], name, True) is None for name in _HEAD_NAMES)
    last = [path for path in list(linears)[-1:] if not in_block(path, headless)]
    return evident or {linears[path] for path in last}
