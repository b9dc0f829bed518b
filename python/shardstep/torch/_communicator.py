"""Communicators over torch's process groups, and the broadcast of a module."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from .. import _core
from .._communicator import Communicator, NcclCommunicator, refusing
from ._compat import group_among, local, spec_of, timeout_of
from ._model import realign
from ._names import names_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Comm: TypeAlias = "Communicator | dist.ProcessGroup | DeviceMesh | None"

_CPU = torch.device("cpu")
_native = weakref.WeakKeyDictionary[Any, dict[torch.device, Communicator]]()
_groups = weakref.WeakKeyDictionary[Communicator, weakref.ref[Any]]()
_made = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]()  # By the whole job's group.


class _Callbacks:
    """What the core calls to reach `torch.distributed`."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        # torch ends a group's threads only once nothing refers to it.
        self._group = weakref.ref(group)
        config = dist.get_backend_config(group)
        self._has_nccl = "cuda:nccl" in config
        self.device = _CPU if "cpu:" in config else _gpu_for(group, device)

    @property
    def group(self) -> "dist.ProcessGroup":
        if (group := self._group()) is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    @contextlib.contextmanager
    def _tensors(self, stream: int, *given: _core.Tensor) -> Iterator[list[torch.Tensor]]:
        """Yield them on a device that the group serves, and on `stream`. The last is written."""
        device = torch.device(given[-1].device)
        with contextlib.ExitStack() as stack:
            if device.type == "cuda" and stream != torch.cuda.current_stream(device).cuda_stream:
                other = (
                    torch.cuda.get_stream_from_external(stream, device)
                    if stream
                    else torch.cuda.default_stream(device)
                )
                stack.enter_context(torch.cuda.stream(other))
            tensors = [from_dlpack(each) for each in given]
            served = device if device.type == "cuda" and self._has_nccl else self.device
            moved = [tensor.to(served) for tensor in tensors]
            yield moved
            if moved[-1] is not tensors[-1]:
                tensors[-1].copy_(moved[-1])

    def all_reduce(self, data: _core.Tensor, op: str, stream: int) -> None:
        with self._tensors(stream, data) as (tensor,):
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), self.group)

    def reduce_scatter(self, full: _core.Tensor, out: _core.Tensor, stream: int) -> None:
        call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        with self._tensors(stream, full, out) as (source, target):
            call(target, source, group=self.group)

    def all_gather(self, part: _core.Tensor, out: _core.Tensor, stream: int) -> None:
        call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        with self._tensors(stream, part, out) as (source, target):
            call(target, source, group=self.group)

    def broadcast(self, data: _core.Tensor, root: int, stream: int) -> None:
        with self._tensors(stream, data) as (tensor,):
            dist.broadcast(tensor, group=self.group, group_src=root)

    def all_to_all(
        self,
        send: _core.Tensor,
        sent: list[int],
        receive: _core.Tensor,
        received: list[int],
        stream: int,
    ) -> None:
        with self._tensors(stream, send, receive) as (source, target):
            # `all_to_all_single` would have NCCL take buffers for every pair of ranks.
            outgoing, incoming = source.split(sent), target.split(received)  # type: ignore[no-untyped-call]
            own = self.group.rank()
            incoming[own].copy_(outgoing[own])
            legs = [
                dist.P2POp(call, part, group=self.group, group_peer=peer)
                for call, parts in ((dist.irecv, incoming), (dist.isend, outgoing))
                for peer, part in enumerate(parts)
                if peer != own and len(part)
            ]
            for work in dist.batch_isend_irecv(legs) if legs else ():
                work.wait()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_mesh(given: object) -> bool:
    return is_distributed() and isinstance(given, dist.device_mesh.DeviceMesh)


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def _group_over(mesh: Any) -> Any:
    for axis in range(mesh.ndim):
        if mesh.size(axis) == mesh.size():
            return mesh.get_group(axis)
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    made, ranks = _made.setdefault(dist.group.WORLD, {}), ranks_of(mesh)
    if ranks not in made:
        made[ranks] = group_among(list(ranks), mesh.get_group(0))
    return made[ranks]


def _group_of(given: object) -> "dist.ProcessGroup":
    if not is_distributed():
        raise _core.BadValueError(
            "communicator: there is no process group; call torch.distributed.init_process_group"
        )
    group: object = dist.group.WORLD if given is None else given
    if is_mesh(group):
        group = _group_over(group)
    if not isinstance(group, dist.ProcessGroup):
        raise _core.BadTypeError(
            f"communicator: got {given!r}, "
            "expected a Communicator, or a process group or mesh with this rank in it"
        )
    return group


def _gpu_for(group: "dist.ProcessGroup", device: torch.device) -> torch.device:
    """`init_process_group(device_id=...)` leaves the current GPU at 0, so that comes last."""
    if device.type == "cuda" and device.index is not None:
        return device
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())


def _over_torch(group: "dist.ProcessGroup", device: torch.device) -> Communicator:
    calls = _Callbacks(group, device)
    made = Communicator(
        _core.callback_communicator(calls, group.rank(), group.size(), str(calls.device))
    )
    made._timeout = timeout_of(group, calls.device) or made._timeout
    _groups[made] = weakref.ref(group)
    return made


def _over_nccl(group: "dist.ProcessGroup", device: torch.device) -> Communicator:
    bootstrap = _over_torch(group, device)
    with refusing(bootstrap):
        # Every rank makes one, which shows that each can open NCCL before any waits for it.
        unique_id = torch.frombuffer(bytearray(_core.nccl_unique_id()), dtype=torch.uint8)
    bootstrap.broadcast(unique_id)
    timeout = bootstrap._timeout
    made = NcclCommunicator(bytes(unique_id.tolist()), group.rank(), group.size(), device, timeout)
    _groups[made] = weakref.ref(group)
    return made


def communicator(
    process_group: "dist.ProcessGroup | None" = None, native: bool | None = None
) -> Communicator:
    """Return a communicator over a process group, by default the whole job's. Collective.

    `native=True` starts shardstep's own NCCL, with the group's timeout, on the group's `device_id`
    or else the current GPU. `native=False` calls `torch.distributed`. None is native if the group
    has NCCL.
    """
    group = _group_of(process_group)
    if native or (native is None and "cuda:nccl" in dist.get_backend_config(group)):
        return _over_nccl(group, _gpu_for(group, _CPU))
    return _over_torch(group, _CPU)


def group_under(comm: Communicator) -> "dist.ProcessGroup | None":
    """Return the process group that `communicator` made it from, if it did."""
    while comm.inner is not None:
        comm = comm.inner
    return _groups[comm]() if comm in _groups else None


def gpu_of(comm: Communicator, wanted: torch.device | None) -> torch.device | None:
    """Return the GPU to send from or receive on, if the communicator has NCCL and one is wanted."""
    if comm.device != "cpu":
        return torch.device(comm.device)
    group = group_under(comm)
    if group is None or "cuda:nccl" not in dist.get_backend_config(group):
        return None
    return _gpu_for(group, wanted or _CPU) if wanted is None or wanted.type == "cuda" else None


def device_of(params: Iterable[torch.Tensor]) -> torch.device:
    """Return where the trained ones are, since frozen ones may be kept on the host."""
    first = min(params, key=lambda param: not param.requires_grad, default=None)
    return _CPU if first is None else first.device


def resolve(comm: Comm, device: torch.device, native: bool = True) -> Communicator:
    """Return `comm`, or a communicator over it for tensors on `device`."""
    if isinstance(comm, Communicator):
        return comm
    group = _group_of(comm)
    if not native or device.type != "cuda":
        return _over_torch(group, device)
    made = _native.setdefault(group, {})
    if device not in made:
        made[device] = _over_nccl(group, device)
    return made[device]


def broadcast_module(
    model: torch.nn.Module, root: int = 0, max_chunk_bytes: int = 64 << 20, comm: Comm = None
) -> None:
    """Copy the root's parameters and buffers to every rank, bit for bit. Collective.

    It sends a tied tensor once, and leaves sharded DTensors alone. Without `torch.distributed` it
    does nothing. Tensors that a module keeps as plain attributes, such as bitsandbytes'
    `quant_state`, are not sent: give those to `Communicator.broadcast`.
    """
    if comm is None and not is_distributed():
        return
    listed = dict([*model.named_parameters(), *model.named_buffers()])
    (names,) = names_of([{"params": listed, "param_names": listed}])
    device = next((each.device for each in listed.values() if each.is_cuda), _CPU)
    ranks = resolve(comm, device)
    with refusing(ranks):
        bounded = ranks.bounded(max_chunk_bytes)
    broadcast_tensors(dict(zip(names, listed.values(), strict=True)), bounded, root)


def broadcast_tensors(given: Mapping[str, torch.Tensor], comm: Communicator, root: int = 0) -> None:
    """Collective. Sharded DTensors are left alone."""
    with refusing(comm):
        owned = {
            name: tensor
            for name, tensor in given.items()
            if (spec := spec_of(tensor)) is None or all(it.is_replicate() for it in spec.placements)
        }
        realign(owned.values())
        tensors = {name: local(tensor).detach() for name, tensor in owned.items()}
        # NCCL does not reach a tensor that a model keeps on the host.
        staged = {
            name: each.to(comm.device)
            for name, each in tensors.items()
            if each.is_cpu and comm.device != "cpu"
        }
    comm.broadcast({**tensors, **staged}, root)
    for name, received in staged.items():
        tensors[name].copy_(received)
    torch.autograd.graph.increment_version([it for it in owned.values() if not it.is_inference()])
