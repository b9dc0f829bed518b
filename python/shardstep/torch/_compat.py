"""Every name of torch's that is not public, and so may change with its version."""

import gc
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

# What torch.compile, activation checkpointing and FSDP1 add to a parameter's name.
WRAPPER_NAMES = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
# As a subclass's `__torch_function__`, it makes the results of operations plain tensors.
PLAIN_RESULTS: Any = torch._C._disabled_torch_function_impl

# Inside it, a subclass's own `__torch_function__` is not called.
AS_PLAIN_TENSORS: Any = torch._C.DisableTorchFunctionSubclass

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's own part, with no record in autograd, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def writes_to(tensor: torch.Tensor) -> int:
    """How many operations have changed it in place, or a view of it."""
    return tensor._version


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording."""
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None


def is_faking() -> bool:
    """Whether the compiler is running code on tensors that have no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_operator(function: object) -> bool:
    """Whether it is an overload from `torch.ops`."""
    return isinstance(function, torch._ops.OpOverload)


def timeout_of(group: Any, device: torch.device) -> float | None:
    """Return a process group's, in seconds, if its backend tells."""
    options = getattr(group._get_backend(device), "options", None)
    return None if options is None else options._timeout.total_seconds()


def metadata_of(state_dict: object) -> Any:
    """Return each module's own notes in a state dict, if it has room for them."""
    return getattr(state_dict, "_metadata", None)


def fsdp_modules() -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Yield each module that went through `fully_shard`, with its sharded parameters."""
    for module, owned in _fsdp_records():
        yield module, [each.sharded_param for each in owned]


def fsdp_gathered_ids() -> set[int]:
    """Return the ids of the whole parameters that `fully_shard` shows during a forward pass."""
    records = (each for _, owned in _fsdp_records() for each in owned)
    return {id(each._unsharded_param) for each in records if hasattr(each, "_unsharded_param")}


def _fsdp_records() -> Iterator[tuple[Any, list[Any]]]:
    registry: Any = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield module, [each for group in groups if group for each in group.fsdp_params]


def fsdp1_shard_ids(params: Collection[torch.Tensor]) -> set[int]:
    """Return ids that include those of the parameters which FSDP1 has cut among several ranks."""
    flat: Any = sys.modules.get("torch.distributed.fsdp._flat_param")
    if not flat or not any(vars(p).keys() & {"_fsdp_flattened", "_is_flat_param"} for p in params):
        return set()
    # Only its handle knows the strategy, and nothing leads from a parameter to the handle.
    handles = [each for each in gc.get_objects() if type(each) is flat.FlatParamHandle]
    cut = [each.flat_param for each in handles if each.uses_sharded_strategy]
    return {id(param) for each in cut for param in [each, *(each._params or ())]}
