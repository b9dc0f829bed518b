"""Every name of torch's that is not public, and so may change with its version."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

# What torch.compile, activation checkpointing and FSDP1 add to a parameter's name.
WRAPPER_NAMES = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
# As a subclass's `__torch_function__`, it makes the results of operations plain tensors.
PLAIN_RESULTS: Any = torch._C._disabled_torch_function_impl

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's own part, with no record in autograd, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording."""
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None


def timeout_of(group: Any, device: torch.device) -> float | None:
    """Return a process group's, in seconds, if its backend tells."""
    options = getattr(group._get_backend(device), "options", None)
    return None if options is None else options._timeout.total_seconds()


def metadata_of(state_dict: object) -> Any:
    """Return each module's own notes in a state dict, if it has room for them."""
    return getattr(state_dict, "_metadata", None)


def fsdp_modules() -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Yield each module that went through `fully_shard`, with its sharded parameters."""
    registry: Any = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            owned = (each for group in groups if group for each in group.fsdp_params)
            yield module, [each.sharded_param for each in owned]
