"""Every name of torch's that is not public, and so may change with its version."""

import datetime
import hashlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

# What torch.compile, activation checkpointing and FSDP1 add to a parameter's name.
WRAPPER_NAMES = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
# As a subclass's `__torch_function__`, it makes the results of operations plain tensors.
PLAIN_RESULTS: Any = torch._C._disabled_torch_function_impl

# Inside it, a subclass's own `__torch_function__` is not called.
AS_PLAIN_TENSORS: Any = torch._C.DisableTorchFunctionSubclass

leaves_of = torch.utils._pytree.tree_leaves

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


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
    """Return a process group like `model`, which only its own ranks take part in making.

    torch would name it by a count of the groups so far, which differs between ranks, and may
    advance the count on these ranks alone. So it gets a name that depends on its ranks only.
    """
    dist = torch.distributed
    c10d: Any = dist.distributed_c10d
    name = "shardstep-" + hashlib.sha256(str(ranks).encode()).hexdigest()[:32]
    world: Any = dist.group.WORLD
    device = torch.device(model._device_types[0].type)
    timeout = timeout_of(model, device)
    # With a device, torch would split the whole job's NCCL communicator, which needs all its ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    naming, c10d._process_group_name = c10d._process_group_name, lambda *_, **__: name
    try:
        return dist.new_group(
            ranks,
            None if timeout is None else datetime.timedelta(seconds=timeout),
            dist.get_backend_config(model),
            use_local_synchronization=True,
        )
    finally:
        world.bound_device_id, c10d._process_group_name = bound, naming


def current_raw_stream(device: torch.device) -> int:
    """As `torch.cuda.current_stream(device).cuda_stream`, which is slow enough to matter."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def version_of(tensor: torch.Tensor) -> int:
    """Return how often it has been written in place, but not through `.data`."""
    with AS_PLAIN_TENSORS():
        return tensor._version


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call it at the end of this backward pass, on the caller's streams, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hook_first_after_accumulation(param: Any, hook: Callable[..., None]) -> RemovableHandle:
    """As `register_post_accumulate_grad_hook`, but ahead of the hooks that are there."""
    handle: RemovableHandle = param.register_post_accumulate_grad_hook(hook)
    hooks = param._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:  # torch reads it as a plain dict, which ignores `move_to_end`.
        hooks[key] = hooks.pop(key)
    return handle


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording."""
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None


def needs_dispatcher(*tensors: torch.Tensor | None) -> bool:
    """Whether a call on these is being traced or transformed, or one has no plain memory."""
    return (
        torch.compiler.is_compiling()
        or is_tracing()
        or torch._C._get_dispatch_mode(_FAKE) is not None
        or torch._C._are_functorch_transforms_active()
        or not all(each is None or has_plain_memory(each) for each in tensors)
    )


def has_plain_memory(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return plain and not (tensor.is_meta or tensor._is_zerotensor())


def timeout_of(group: Any, device: torch.device) -> float | None:
    """Return a process group's, in seconds, if its backend tells."""
    options = getattr(group._get_backend(device), "options", None)
    return None if options is None else options._timeout.total_seconds()


def metadata_of(state_dict: object) -> Any:
    """Return each module's own notes in a state dict, if it has room for them."""
    return getattr(state_dict, "_metadata", None)


# A module on the heap may be one whose constructor failed, so these four assume no attribute.
def children_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for _, each in vars(module).get("_modules", {}).items() if each is not None]


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [item for item in vars(module).get("_parameters", {}).items() if item[1] is not None]


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return dict(vars(module).get("_buffers", {}).items())


def persistent_buffers(module: torch.nn.Module) -> list[str]:
    """Return the names of those of its own that `state_dict` would, without running its hooks."""
    passing = vars(module).get("_non_persistent_buffers_set", ())
    return [name for name in own_buffers(module) if name not in passing]


def kept_in_float32(module: torch.nn.Module) -> list[str]:
    """Return the patterns of the parameters that a Hugging Face model does not let be narrowed."""
    keys = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    return [each for key in keys for each in getattr(module, key, None) or ()]


def forward_pre_hooks(module: Any) -> dict[int, Callable[..., Any]]:
    """The module's own table, by the handles' ids."""
    return module._forward_pre_hooks  # type: ignore[no-any-return]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Return all that run before or after its `forward`, the global ones too."""
    shared = torch.nn.modules.module
    tables = [module._forward_pre_hooks, module._forward_hooks]
    tables += [shared._global_forward_pre_hooks, shared._global_forward_hooks]
    return [hook for table in tables for hook in table.values()]


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the tensors that an operator declares that it changes."""
    declared = operator._schema.arguments
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    written = [given.get(each.name) for each in declared if each.is_write]
    return [each for each in leaves_of(written) if each is not None]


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


def is_tensor_parallel(param: torch.Tensor) -> bool:
    """Whether it is a DTensor for some other reason than `fully_shard`."""
    records = (each for _, owned in _fsdp_records() for each in owned)
    return hasattr(param, "_local_tensor") and all(
        each.is_dtensor for each in records if each.sharded_param is param
    )


def is_fsdp1_parameter(param: torch.Tensor) -> bool:
    return bool(vars(param).keys() & {"_fsdp_flattened", "_is_flat_param"})


def fsdp1_handle_type() -> Any:
    return sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle


def fsdp1_shards(handle: Any) -> list[torch.Tensor]:
    """Return the parameters of which the handle leaves this rank a part."""
    flat = handle.flat_param
    return [flat, *(flat._params or ())] if handle.uses_sharded_strategy else []


def ddp_parameters(ddp: torch.nn.Module) -> list[torch.Tensor]:
    """Return those whose gradients it averages, and none if its constructor failed."""
    return vars(ddp).get("_module_parameters", []) if "reducer" in vars(ddp) else []


def join_of(ddp: Any) -> object | None:
    """Return a token that is new for each `Join` that was made over it, or None before any."""
    return ddp._join_config if ddp._join_config.enable else None


def is_joining(join: Any, ddp: object) -> bool:
    return any(each is ddp for each in vars(join).get("_joinables", ()))


def asked_for_unflattened_state() -> bool:
    """Whether torch.distributed.checkpoint's `get_state_dict` calls, and will not flatten."""
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
    }
    getting = frames.get("_get_optim_state_dict")
    if getting is None or "_load_optim_state_dict" in frames:
        return False
    return not getting.f_locals["info"].flatten_optimizer_state_dict


def flattened_state_being_loaded() -> Iterator[dict[str, Any]]:
    """Yield the dicts that the callers in torch.distributed.checkpoint or torchtitan hold."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(("torch.distributed.", "torchtitan.")):
            yield from (each for each in frame.f_locals.values() if isinstance(each, dict))


def run_hooks(optimizer: torch.optim.Optimizer, kind: str, *packed: dict[str, Any]) -> Any:
    """Run those that `register_{kind}_hook` has added. Each may replace a dict that it gets."""
    for hook in list(getattr(optimizer, f"_optimizer_{kind}_hooks").values()):
        result = hook(optimizer, *packed)
        packed = (result,) if packed and result is not None else packed
    return packed[0] if packed else None


def ddp_averages_all(ddp: Any) -> bool:
    """Whether no parameter has thawed since it was made, which it would not know of."""
    averaged = ddp._get_ddp_logging_data().get("num_parameter_tensors", math.inf)
    return bool(sum(param.requires_grad for param in ddp_parameters(ddp)) <= averaged)


def ddp_progress(ddp: Any) -> tuple[int, ...]:
    """Return values that change with each backward pass that it averages, and are 0 before any."""
    return tuple(ddp.reducer.get_backward_stats()) if ddp_parameters(ddp) else ()
