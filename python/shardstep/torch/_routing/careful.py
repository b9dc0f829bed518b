"""`routing="careful"`: corrects the basic roles by the modules around a weight, and its shape."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .roles import (
    CONTAINERS,
    CONVOLUTIONS,
    Role,
    Route,
    Site,
    basic,
    in_block,
    is_a,
    is_headless,
    kind,
)

Modules = Mapping[str, nn.Module]

_HEAD = re.compile(r"(^|[._])(head|classifier|score|logit|unembed)s?$|(^|\.)output$")
_PATCHES = re.compile(r"patch_?emb")
_TABLE = re.compile(r"(^|_)(token|latent|register|prompt|codebook)s?(_|$)|(^|_)queries$")
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
# Not `query_key_value` or `wqkv`, whose rows take turns head by head.
_FUSED = {"qkv", "qkv_proj", "qkv_linear", "to_qkv", "Wqkv", "c_attn"}
_AFTER_ATTENTION = "o_proj", "out_proj", "c_proj", "proj", "to_out", "Wo"
_MOST_INPUT_CHANNELS = 4


def careful(modules: Modules) -> Iterator[tuple[Site, Route]]:
    routes = list(basic(modules, may_guess_head=not is_headless(modules[""])))
    layers = {site.path: site.owner for site, _ in routes if _is_layer(site.owner)}
    inside = {path for path in modules if in_block(modules, path, keyed_too=True)}
    ends = _heads(modules, layers, inside) | _inputs(layers)
    for site, (role, options) in routes:
        if role < Role.EMBEDDING:
            outside = bool(inside) and not in_block(modules, f"{site.path}.", keyed_too=True)
            if site.owner in ends or _is_depthwise(site) or _is_table(site, outside):
                role = Role.EMBEDDING
            elif role == Role.STACK:
                role, options = _of_three_axes(site)
            elif site.param.ndim == 2:
                options = options | _split(modules, site, role == Role.TRANSPOSED)
        yield site, Route(role, options)


def _is_layer(module: nn.Module) -> bool:
    return is_a(module, nn.Linear, *CONVOLUTIONS) or kind(module) == "Conv1D"


def _heads(modules: Modules, layers: Modules, inside: set[str]) -> set[nn.Module]:
    """The layers after the last block, and the last layer of whatever is named as a head."""
    paths = list(layers)
    last = max((at for at, path in enumerate(paths) if path in inside), default=len(paths))
    found = {layers[path] for path in paths[last + 1 :]}
    for path, module in modules.items():
        if _HEAD.search(path) and path not in inside:
            several = is_a(module, nn.ModuleList, nn.ModuleDict)
            for head in module.children() if several else [module]:
                found.update(list(filter(_is_layer, head.modules()))[-1:])
    return found


def _inputs(layers: Modules) -> set[nn.Module]:
    """Patch embeddings, and convolutions that come first or have few input channels."""
    found = {layer for path, layer in layers.items() if _PATCHES.search(path)}
    for at, layer in enumerate(layers.values()):
        few = getattr(layer, "in_channels", 0) <= _MOST_INPUT_CHANNELS
        if is_a(layer, *CONVOLUTIONS) and (at == 0 or few):
            found.add(layer)
    return found


def _is_depthwise(site: Site) -> bool:
    return site.param.ndim > 2 and site.param.shape[1] == 1


def _is_table(site: Site, outside_blocks: bool) -> bool:
    if _is_layer(site.owner) or site.leaf.endswith("weight") or _are_experts(site):
        return False
    return outside_blocks or len(site.param) == 1 or bool(_TABLE.search(site.leaf))


def _are_experts(site: Site) -> bool:
    name = site.path.rpartition(".")[2]
    return site.param.ndim == 3 and bool(_EXPERTS.search(f"{name} {kind(site.owner)} {site.leaf}"))


def _of_three_axes(site: Site) -> Route:
    owner = site.owner
    if hasattr(owner, "kernel_size"):
        return Route(Role.CONVOLUTION, {"matrices": "flatten"})
    if not _are_experts(site):
        return Route(Role.EMBEDDING, {})
    shapes = {name: each.shape[1:] for name, each in owner.named_parameters(recurse=False)}
    up, down = shapes.get("gate_up_proj"), shapes.get("down_proj")
    # The gate and the value together have twice the outputs that `down` has inputs.
    by_shape = down and up == (down[-1], 2 * down[0])
    transposed = {"transposed": True} if getattr(owner, "is_transposed", by_shape) else {}
    return Route(Role.STACK, {"matrices": "batch", **transposed})


def _split(modules: Modules, site: Site, transposed: bool) -> dict[str, Any]:
    """The blocks of a projection that has all its queries, then its keys, then its values."""
    outputs, inputs = site.param.shape[::-1] if transposed else site.param.shape
    if site.leaf == "in_proj_weight" and outputs == 3 * inputs:
        return {"split": [inputs] * 3}
    parent, _, name = site.path.rpartition(".")
    attention = modules[parent]
    if name == "in_proj_qkv" and site.leaf == "weight":  # Its keys are as wide as its queries.
        values = _width_of_queries(attention) or outputs // 3
        keys, odd = divmod(outputs - values, 2)
        return {"split": [keys, keys, values]} if keys > 0 and not odd else {}
    interleaved = kind(attention) == "CodeGenAttention" or (
        kind(attention) == "GPTBigCodeAttention" and not attention.multi_query
    )
    if name not in _FUSED or site.leaf != "weight" or interleaved:
        return {}
    queries = _width_of_queries(attention) or inputs
    if getattr(attention, "is_cross_attention", False):
        return {"split": [queries] * 2} if outputs == 2 * queries else {}
    keys, odd = divmod(outputs - queries, 2)
    return {"split": [queries, keys, keys]} if keys > 0 and not odd and not queries % keys else {}


def _width_of_queries(attention: nn.Module) -> int | None:
    """Attention hands as many values on."""
    after = (child for name, child in attention.named_children() if name in _AFTER_ATTENTION)
    layers = (each for child in after for each in child.modules() if not is_a(each, *CONTAINERS))
    return getattr(next(layers, None), "in_features", None)
