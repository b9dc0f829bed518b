"""The messages of a broadcast, and what it takes of a module."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardstep.torch as sst
from networks import mesh_of


def messages_of(tensors, budget):
    """Broadcast through torch, and return each payload's address and bytes."""
    seen, real = [], dist.broadcast

    def noting(payload, **options):
        assert payload.device == tensors[0].device
        seen.append((payload.data_ptr(), payload.nbytes))
        real(payload, **options)

    with mock.patch.object(dist, "broadcast", noting):
        sst.communicator(native=False).bounded(budget).broadcast(tensors)
    return seen


def messages(_):
    large = torch.ones(30, dtype=torch.float64)
    at = large.data_ptr()
    assert messages_of([large], 101) == [(at, 96), (at + 96, 96), (at + 192, 48)]

    staged = messages_of([*torch.ones(20, 10), torch.ones(30, 20).T], 101)
    assert [size for _, size in staged] == [80] * 10 + [100] * 24
    assert max(at + size for at, size in staged) - min(at for at, _ in staged) <= 2 * 101


def test_a_large_tensor_goes_from_its_own_memory_and_no_element_is_split(on_ranks):
    on_ranks(2, messages)


def reductions(comm):
    bounded, x, out = comm.bounded(8), torch.ones(100), torch.ones(50)
    before = comm.stats()["calls"]
    bounded.all_reduce(x)
    bounded.reduce_scatter(x, out)
    assert (out.tolist(), comm.stats()["calls"] - before) == ([4] * 50, 2)


def test_a_budget_does_not_cut_reductions(on_ranks):
    on_ranks(2, reductions)


def from_another_root(comm):
    def own():
        return torch.full((2,), float(comm.rank))

    model, mesh = nn.Module(), mesh_of(2)
    model.plain = nn.Parameter(own())
    model.replica = nn.Parameter(DTensor.from_local(own(), mesh, [Replicate()]))
    model.shard = nn.Parameter(DTensor.from_local(own(), mesh, [Shard(0)]))
    model.register_buffer("unsaved", own(), persistent=False)
    sst.broadcast_module(model, root=1)
    held = model.plain, model.unsaved, model.replica.to_local(), model.shard.to_local()
    return [each[0].item() for each in held]


def test_a_module_comes_from_the_root_except_for_its_shards(on_ranks):
    assert on_ranks(2, from_another_root) == [[1, 1, 1, 0], [1, 1, 1, 1]]


def conjugated(comm):
    plain = torch.tensor([comm.rank + 2j])
    with pytest.raises(ValueError, match="conj"):
        comm.broadcast(plain.conj() if comm.rank else plain)
    comm.broadcast(lazy := plain.conj())
    assert lazy.tolist() == [-2j]


def test_a_lazily_conjugated_view_must_be_one_on_every_rank(on_ranks):
    on_ranks(2, conjugated)
