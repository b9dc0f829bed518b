"""What each of a model's parameters is for, as `routing="basic"` reads it."""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from .._compat import local
from .._vocab import VocabParallelEmbedding

_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "output", "unembed"}
_TABLE_NAME = re.compile(
    r"(^|_)(emb|embeds?|embeddings?|pos|position|positional|table|w[pt]e)(_|$)"
)
_VECTOR_NAME = re.compile(r"bias$|^A_log$")  # The second is a state-space model's decay rates.
CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
CONVOLUTIONS = [getattr(nn, f"{base}{n}d") for base in ("Conv", "ConvTranspose") for n in "123"]


class Role(IntEnum):
    """In the order of the groups. A tied weight takes the last of its roles."""

    MATRIX = 0
    TRANSPOSED = 1
    CONVOLUTION = 2
    STACK = 3
    EMBEDDING = 4
    VECTOR = 5


_OPTIONS: dict[Role, dict[str, Any]] = {
    Role.TRANSPOSED: {"transposed": True},
    Role.CONVOLUTION: {"matrices": "flatten"},
    Role.STACK: {"matrices": "batch"},
}


def is_a(module: nn.Module, *classes: type) -> bool:
    """As isinstance, but also for a scripted module, which keeps only its class's name."""
    return isinstance(module, classes) or kind(module) in [each.__name__ for each in classes]


def kind(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


class Route(NamedTuple):
    role: Role
    options: dict[str, Any]  # For Muon, should it get the parameter.


class Site(NamedTuple):
    """One of the places where a model has a parameter."""

    param: torch.Tensor
    path: str  # Of its owner.
    leaf: str
    owner: nn.Module


def _sites(modules: Mapping[str, nn.Module]) -> Iterator[Site]:
    for name, param in modules[""].named_parameters(remove_duplicate=False):
        plain = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
        path, _, leaf = plain.rpartition(".")
        if isinstance(modules[path], nn.ParameterDict | nn.ParameterList):
            leaf = f"{path.rpartition('.')[2]}_{leaf}"
        yield Site(param, path, leaf, modules[path])


def from_elsewhere(model: nn.Module) -> set[torch.Tensor]:
    """Return the frozen weights that are quantised, or that a PEFT model's adapters were put on."""
    found = {param for param in model.parameters() if _is_quantised(param)}
    for module in model.modules():
        if isinstance(adapters := getattr(module, "peft_config", None), dict):
            own = module.named_parameters()
            found.update(
                param for name, param in own if adapters.keys().isdisjoint(name.split("."))
            )
    return {param for param in found if not param.requires_grad}


def _is_quantised(param: torch.Tensor) -> bool:
    own = local(param)
    wrapped = type(own) not in (torch.Tensor, nn.Parameter, nn.UninitializedParameter)
    return wrapped or (own.dtype.itemsize == 1 and own.dtype != torch.bool)


def is_headless(model: nn.Module) -> bool:
    """A pipeline's stage keeps None for a head that it lacks."""
    return any(getattr(model, name, True) is None for name in _HEAD_NAMES)


def basic(
    modules: Mapping[str, nn.Module], may_guess_head: bool = True
) -> Iterator[tuple[Site, Route]]:
    in_head = {param for head in _heads(modules, may_guess_head) for param in head.parameters()}
    for site in _sites(modules):
        role = _role_of(site.param, site.leaf, site.owner, site.param in in_head)
        yield site, Route(role, _OPTIONS.get(role, {}))


def in_block(modules: Mapping[str, nn.Module], path: str, keyed_too: bool = False) -> bool:
    stacks = CONTAINERS if keyed_too else (nn.ModuleList, nn.Sequential)
    parts = path.split(".")
    chain = [modules[".".join(parts[:end])] for end in range(len(parts))]
    return any(
        is_a(outer, *stacks) and not is_a(inner, *CONTAINERS) for outer, inner in pairwise(chain)
    )


def _role_of(param: torch.Tensor, leaf: str, owner: nn.Module, in_head: bool) -> Role:
    if param.ndim < 2 or _VECTOR_NAME.search(leaf) or re.search(r"Norm(\dd)?$", kind(owner)):
        return Role.VECTOR
    if in_head or is_a(owner, nn.Embedding, nn.EmbeddingBag, VocabParallelEmbedding):
        return Role.EMBEDDING
    if sum(size > 1 for size in param.shape) < 2:
        return Role.VECTOR
    if _TABLE_NAME.search(leaf):
        return Role.EMBEDDING
    if is_a(owner, *CONVOLUTIONS) or param.ndim > 3:
        return Role.CONVOLUTION
    if param.ndim == 3:
        return Role.STACK
    # Hugging Face's Conv1D is a linear layer stored as (inputs, outputs).
    return Role.TRANSPOSED if kind(owner) == "Conv1D" else Role.MATRIX


def _heads(modules: Mapping[str, nn.Module], may_guess: bool) -> set[nn.Module]:
    """The declared output layers, else those tied or named as one, else the last linear layer."""
    getters = [getattr(module, "get_output_embeddings", None) for module in modules.values()]
    if declared := {getter() for getter in getters if callable(getter)} - {None}:
        return declared

    def last_linear(inside: nn.Module) -> list[nn.Module]:
        return [module for module in inside.modules() if is_a(module, nn.Linear)][-1:]

    tables = {
        param
        for module in modules.values()
        if is_a(module, nn.Embedding, VocabParallelEmbedding)
        for param in module.parameters()
    }
    linears = {path: module for path, module in modules.items() if is_a(module, nn.Linear)}
    evident = {module for module in linears.values() if tables.intersection(module.parameters())}
    for path, module in modules.items():
        if path.rpartition(".")[2] in _HEAD_NAMES and not in_block(modules, path):
            evident.update(last_linear(module))
    # A pipeline's stage keeps its blocks in a ModuleDict.
    headless = is_headless(modules[""])
    last = [path for path in list(linears)[-1:] if not in_block(modules, path, headless)]
    return evident or {linears[path] for path in last if may_guess}
