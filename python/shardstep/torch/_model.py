"""The model that owns an optimizer's parameters, and what a run needs of it besides them."""

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._positions import is_position
from ._compat import (
    children_of,
    fsdp_modules,
    has_plain_memory,
    kept_in_float32,
    local,
    own_buffers,
    own_parameters,
    persistent_buffers,
)
from ._names import unwrapped

_FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16
_TRAINED = "_shardstep_trained"
_STATISTICS = "running_mean", "running_var"


class BufferSite(NamedTuple):
    """Where a model keeps a buffer or a frozen weight, which a cast or a move replaces."""

    owner: nn.Module
    leaf: str

    @property
    def tensor(self) -> torch.Tensor | None:
        return (dict(own_parameters(self.owner)) | own_buffers(self.owner)).get(self.leaf)


class _Root:
    """An outermost module, held weakly. It names its tensors as the optimizer's names suggest."""

    def __init__(self, module: nn.Module, dropped: str = "", added: str = "") -> None:
        self._parts = [(path, weakref.ref(each)) for path, each in module.named_modules()]
        self._dropped, self._added = dropped, added

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each with the prefix of its tensors' names. The parts may outlive a container."""
        seen: set[nn.Module] = set()
        for top, held in self._parts:
            if (part := held()) is not None and part not in seen:
                for path, module in part.named_modules(seen, top):
                    prefix = unwrapped(f"{path}." if path else "")
                    if prefix.startswith(self._dropped):
                        prefix = self._added + prefix.removeprefix(self._dropped)
                    yield prefix, module


class Model:
    """One module, or the several that an optimizer's parameters belong to."""

    def __init__(self, roots: Sequence[_Root]) -> None:
        self._roots = roots

    @classmethod
    def of(cls, module: nn.Module) -> "Model":
        return cls([_Root(module)])

    @classmethod
    def around(
        cls, params: Mapping[str, torch.Tensor], modules: Sequence[nn.Module]
    ) -> "Model | None":
        """Find the outermost of `modules` that own the parameters."""
        names = {id(param): name for name, param in params.items()}
        places = {key: place for place, key in enumerate(names)}
        owned, roots = _owned_by_roots(places, modules), []
        while owned:
            # A wrapper, or a container of some layers, may share the parameters with the model.
            root = max(owned, key=lambda it: (len(owned[it]), -min(owned[it]), *_fullness(it)))
            roots.append(_Root(root, *_prefixes(root, names)))
            taken = owned.pop(root)
            owned = {each: own - taken for each, own in owned.items() if own - taken}
        return cls(roots) if roots else None

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each once, with a prefix that no other has."""
        seen, taken = set[nn.Module](), set[str]()
        for index, root in enumerate(self._roots):
            found = [(prefix, module) for prefix, module in root.modules() if module not in seen]
            clashes = any(prefix in taken for prefix, module in found if _has_tensors(module))
            for prefix, module in found:
                yield f"model{index}.{prefix}" if clashes else prefix, module
            seen.update(module for _, module in found)
            taken.update(prefix for prefix, module in found if _has_tensors(module))

    def buffers(self, persistent: bool = True) -> dict[str, BufferSite]:
        """Return those that a state dict would have, or else all. Some may be None for now."""
        return {
            prefix + leaf: BufferSite(module, leaf)
            for prefix, module in self.modules()
            for leaf in (persistent_buffers(module) if persistent else own_buffers(module))
        }

    def frozen_weights(self) -> dict[str, BufferSite]:
        """Return each under its first name."""
        found: dict[int, tuple[str, BufferSite]] = {}
        for prefix, module in self.modules():
            for leaf, param in own_parameters(module):
                if not param.requires_grad:
                    found.setdefault(id(param), (prefix + leaf, BufferSite(module, leaf)))
        return dict(found.values())

    def parameter_names(self) -> dict[int, str]:
        """By each parameter's id."""
        names: dict[int, str] = {}
        for prefix, module in self.modules():
            for leaf, param in own_parameters(module):
                names.setdefault(id(param), prefix + leaf)
        return names

    def with_extra_state(self) -> dict[str, nn.Module]:
        """Return the modules that add to a state dict through `get_extra_state`, by its key."""
        plain = nn.Module.get_extra_state
        return {
            f"{prefix}_extra_state": module
            for prefix, module in self.modules()
            if getattr(type(module), "get_extra_state", plain) is not plain
        }

    def float32_among(self, names: Iterable[str]) -> set[str]:
        """Return the names that Hugging Face's loader would keep in float32."""
        globs = {each for _, module in self.modules() for each in kept_in_float32(module)}
        pattern = re.compile("|".join(each.replace("*", ".*") for each in globs))
        return set(filter(pattern.search, names)) if globs else set()

    def buffers_with_nan(self) -> dict[str, bool]:
        """Return by name whether each holds one, and may mean to. No norm's statistics do."""
        flags: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, site in self.buffers().items():
            if site.leaf not in _STATISTICS and is_dense(tensor := site.tensor):
                assert tensor is not None
                if (own := local(tensor).detach()).dtype in _FLOATS and own.numel():
                    flags.setdefault(own.device, {})[name] = own.amax().isnan()
        return {
            name: flag
            for each in flags.values()
            for name, flag in zip(each, torch.stack([*each.values()]).tolist(), strict=True)
        }


def mark_trained(params: Iterable[torch.Tensor]) -> None:
    """Their values now exist nowhere else, so the checkpoints of any later optimizer need them."""
    for param in params:
        vars(param)[_TRAINED] = True


def was_trained(param: torch.Tensor | None) -> bool:
    return hasattr(param, _TRAINED)


def is_dense(tensor: torch.Tensor | None) -> bool:
    """Whether its elements lie in memory that DLPack can describe."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return False
    own = local(tensor)
    wraps = hasattr(own, "__tensor_flatten__")
    return own.layout == torch.strided and not (own.is_meta or own.is_quantized or wraps)


def realign(tensors: Iterable[torch.Tensor | None]) -> None:
    """Move those to new memory that a memory-mapped file has left at an odd address.

    `from_pretrained` does that on the CPU. Tensors that shared their memory still do.
    """
    moved: dict[object, torch.Tensor] = {}
    for tensor in tensors:
        if tensor is None or not has_plain_memory(tensor):
            continue
        if (address := tensor.data_ptr()) % tensor.element_size():
            if (key := (address, tensor.dtype, tensor.shape, tensor.stride())) not in moved:
                with torch.inference_mode(False):
                    moved[key] = tensor.detach().clone()
            tensor.data = moved[key]


def _has_tensors(module: nn.Module) -> bool:
    return bool(own_buffers(module)) or any(True for _ in own_parameters(module))


def _owned_by_roots(
    places: Mapping[int, int], modules: Sequence[nn.Module]
) -> dict[nn.Module, set[int]]:
    """Return the modules without a parent that own some of the parameters, with their places."""
    # FSDP2 shows gathered copies in place of the parameters, until the backward pass has ended.
    sharded = {id(module): params for module, params in fsdp_modules()}
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in children_of(module):
            parents.setdefault(id(child), []).append(module)
    owned: dict[nn.Module, set[int]] = {}
    for module in modules:
        params = [*(param for _, param in own_parameters(module)), *sharded.get(id(module), ())]
        own = {places[id(param)] for param in params if id(param) in places}
        above, seen = [module], set[int]()
        while own and above:
            if id(top := above.pop()) not in seen:
                seen.add(id(top))
                above += parents.get(id(top), ())
                if id(top) not in parents:
                    owned.setdefault(top, set()).update(own)
    return owned


def _fullness(root: nn.Module) -> tuple[int, int]:
    modules = list(root.modules())
    return sum(len(persistent_buffers(each)) for each in modules), -len(modules)


def _prefixes(root: nn.Module, names: Mapping[int, str]) -> tuple[str, str]:
    """Return how the model's name of a parameter begins, and how the optimizer's does instead."""
    for path, param in root.named_parameters():
        if id(param) in names and not is_position(names[id(param)]):
            own, given = unwrapped(path).split("."), names[id(param)].split(".")
            if own[-1] != given[-1]:
                break
            while own and given and own[-1] == given[-1]:
                del own[-1], given[-1]
            return "".join(f"{each}." for each in own), "".join(f"{each}." for each in given)
    return "", ""
