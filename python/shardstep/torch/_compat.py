"""Every name of torch's that is not public, and so may change with its version."""

import datetime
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


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """Return a functional collective's result as a plain tensor, or any other tensor itself."""
    pending: Any = tensor
    return pending.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def spec_of(tensor: torch.Tensor) -> Any:
    """Return a DTensor's `mesh`, `placements` and `shape`, or None for a plain tensor.

    DDP over one axis of a mesh replaces each DTensor by its local part, which remembers them.
    """
    return getattr(tensor, "_spec" if hasattr(tensor, "_local_tensor") else "_st_info", None)


def hides_dtensors(module: torch.nn.Module) -> bool:
    """Whether DDP has made those local parts of this module's DTensors."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, "__name__", "") == "_reconstruct_dtensor" for hook in hooks)


def dtensor_over(own: torch.Tensor, spec: Any, tail: tuple[int, ...] = ()) -> torch.Tensor:
    """`DTensor.from_local` would copy a part that FSDP2 keeps on the CPU to the GPU."""
    from torch.distributed.tensor import DTensor

    meta = spec.tensor_meta._replace(dtype=own.dtype)
    if tail:
        whole = torch.empty(tuple(meta.shape) + tail, device="meta")
        meta = meta._replace(shape=whole.shape, stride=whole.stride())
    return DTensor(own, type(spec)(spec.mesh, spec.placements, meta), requires_grad=False)


def group_among(ranks: list[int], model: Any) -> Any:
    """Return a process group like `model`, which only its own ranks take part in making."""
    dist = torch.distributed
    world: Any = dist.group.WORLD
    device = torch.device(model._device_types[0].type)
    timeout = timeout_of(model, device)
    # With a device, torch would split the whole job's NCCL communicator, which needs all its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(
            ranks,
            None if timeout is None else datetime.timedelta(seconds=timeout),
            dist.get_backend_config(model),
            use_local_synchronization=True,
        )
    finally:
        world.bound_device_id = bound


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


def persistent_buffers(model: torch.nn.Module) -> Iterator[str]:
    """Yield the names that `state_dict` would, without running its hooks."""
    for name, _ in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(path)._non_persistent_buffers_set:
            yield name


def register_container(kind: type) -> None:
    """Let torch find the tensors in a dataclass of this kind."""
    torch.utils._pytree.register_dataclass(kind)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook waits for the gradient of its output."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_fsdp_module(module: torch.nn.Module) -> bool:
    """Whether it went through `fully_shard` itself."""
    return hasattr(type(module), "_get_fsdp_state")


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
        if is_fsdp_module(module):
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
