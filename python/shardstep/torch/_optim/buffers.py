"""A model's buffers, which a run needs as much as its parameters."""

import json
from collections.abc import Mapping

import torch

from ..._communicator import Communicator
from ..._state.record import Record
from .._communicator import broadcast_tensors
from .._compat import local, spec_of
from .._model import BufferSite, Model, is_dense


def broadcast_buffers(model: Model | None, comm: Communicator) -> None:
    """Collective. Give every rank rank 0's values of the buffers that all have, as DDP would."""
    sites = model.buffers(persistent=False) if model else {}
    own = {name: site.tensor for name, site in sites.items()}
    dense = {name: each for name, each in own.items() if each is not None and _is_writable(each)}
    kinds = [(name, str(each.shape), str(each.dtype)) for name, each in dense.items()]
    told = (
        set(map(tuple, json.loads(text)))
        for text in set(comm._core.share("Optimizer", json.dumps(kinds)))
    )
    if shared := set.intersection(*told):
        broadcast_tensors({name: dense[name] for name, _, _ in shared}, comm)


def stand_in_for(site: BufferSite, record: Record, device: torch.device) -> torch.Tensor | None:
    """Return a new tensor to load into, if the buffer has no memory yet for the saved values.

    Observers and caches begin as None or with one element, and take their shape from the data.
    """
    held = site.tensor
    shaped = held is not None and not torch.nn.parameter.is_lazy(held)
    if held is not None and shaped:
        grows = held.numel() <= 1 and tuple(held.shape) != record.shape
        if spec_of(held) or not (
            grows or held.is_meta or (is_dense(held) and not _is_writable(held))
        ):
            return None
    dtype = getattr(torch, record.arrays["weight"], None) if held is None else held.dtype
    if held is not None and not held.is_meta:
        device = held.device
    with torch.inference_mode(False):
        return torch.empty(record.shape, dtype=dtype, device=device) if dtype else None


def sparse_parts(tensor: torch.Tensor) -> dict[str, object]:
    entries = tensor.detach().to_sparse().coalesce()
    return {"indices": entries.indices(), "values": entries.values(), "size": [*tensor.shape]}


def restore_sparse(site: BufferSite, parts: Mapping[str, torch.Tensor]) -> None:
    held = site.tensor
    assert held is not None
    saved = torch.sparse_coo_tensor(**parts, check_invariants=True).coalesce()  # type: ignore[arg-type]
    setattr(site.owner, site.leaf, saved.to_sparse(layout=held.layout).to(held.device, held.dtype))


def _is_writable(tensor: torch.Tensor) -> bool:
    """An expanded view has several elements at one address."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    own = local(tensor)
    return all(stride or size <= 1 for stride, size in zip(own.stride(), own.shape, strict=True))
