"""`send_weights` and `receive_weights`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import shardstep.torch as sst
from meshes import Model, batch, mesh_of, spread, stage_of, tensor_parallel
from support import bits


def with_extras(model):
    model.register_buffer("counts", torch.arange(5))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.scalar, model.empty = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.ones(0, 2))
    model.tied = model.scalar
    return model


def expected_of(model, dtype):
    tensors = {**dict(model.named_parameters()), "counts": model.counts}
    return {
        name: (each.shape, bits(each.to(dtype) if dtype and each.is_floating_point() else each))
        for name, each in tensors.items()
    }


def sends(comm, layout, dtype, budget):
    """The first half of the ranks train."""
    counted, expected = sst.communicator(native=False), expected_of(with_extras(Model()), dtype)
    sizes = {"fsdp": {"dp": 2}, "tp": {"tp": 2}, "stages": {"pp": 2}, "both": {"dp": 2, "tp": 2}}[
        layout
    ]
    mesh = mesh_of(side=2, **sizes)
    if mesh.get_local_rank("side") == 0:
        model = stage_of(Model(), comm.rank) if layout == "stages" else Model()
        model = with_extras(spread(model, "rows", side=2, **sizes)[0])
        sst.send_weights(torch.compile(model), dtype=dtype, max_chunk_bytes=budget, comm=counted)
    else:
        received = list(sst.receive_weights(comm=counted))
        assert {name: (each.shape, bits(each)) for name, each in received} == expected
        assert len(received) == len(expected)
        assert {each.device.type for _, each in received} == {torch.ones(1).device.type}
    assert 0 < counted.stats()["max_message_bytes"] <= budget


@pytest.mark.parametrize(
    ("layout", "dtype", "budget"),
    [
        ("fsdp", torch.bfloat16, 100),
        ("tp", None, 1001),
        ("stages", None, 1 << 20),
        pytest.param("both", torch.float16, 4096, marks=pytest.mark.slow),
    ],
)
def test_each_receiver_gets_every_tensor_once(on_ranks, layout, dtype, budget):
    on_ranks(8 if layout == "both" else 4, sends, layout, dtype, budget)


def sends_from_ddp(comm):
    mesh = mesh_of(side=2, dp=1, tp=2)
    if mesh.get_local_rank("side"):
        received = {name: bits(each) for name, each in sst.receive_weights()}
        assert received == {name: bits(each) for name, each in Model().named_parameters()}
        return
    model = tensor_parallel(Model(), mesh["tp"])
    model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["dp"])
    model(batch(0)[:, :-1]).sum().backward()
    sst.send_weights(model)


def test_the_dtensors_that_ddp_hides_are_sent(on_ranks):
    on_ranks(4, sends_from_ddp)


def stops_early(comm):
    for taken in 0, 2:
        if comm.rank == 0:
            sst.send_weights(Model(), max_chunk_bytes=2000)
        elif comm.rank == 1:
            assert len(list(sst.receive_weights(device="cpu"))) == 15
        elif taken:
            for index, _ in enumerate(sst.receive_weights()):
                if index == taken:
                    break
        else:
            sst.receive_weights()
    dist.all_reduce(total := torch.ones(1))
    assert total == 3


def test_a_receiver_that_stops_early_holds_nobody_up(on_ranks):
    on_ranks(3, stops_early)


def mistakes(comm):
    def refused(message, model, receive=None, **options):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            sst.send_weights(model, **options) if comm.rank == 0 else sst.receive_weights(
                device=receive
            )

    half = nn.Module()
    half.w = nn.Parameter(distribute_tensor(torch.ones(4), mesh_of(dp=2), [Shard(0)]))
    refused('shards of "w" do not tile it', half)
    refused("elements of 4 bytes, but max_chunk_bytes is 3", Model(), max_chunk_bytes=3)
    refused("dtype is torch.int8", Model(), dtype=torch.int8)
    refused("on the meta device", Model().to("meta"))
    refused("nowhere", Model(), "nowhere")
    with pytest.raises(ValueError, match="no rank sends"):
        sst.receive_weights()


def test_a_mistake_on_either_side_is_an_error_on_both(on_ranks):
    on_ranks(2, mistakes)
