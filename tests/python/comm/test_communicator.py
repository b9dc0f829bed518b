"""Collectives, broadcasts and failing together."""

import os

import pytest
import torch
from torch import nn

import shardstep as ss
import shardstep.torch as sst
from ranks import LOOPBACK, run_on_ranks
from support import bits, delay, plain_adamw, run_python

WORLDS = pytest.mark.parametrize("world", [2, 3, 4])


def collectives(comm, native):
    comm = comm if native else sst.communicator(native=False)
    rank, world, before = comm.rank, comm.world_size, comm.stats()
    assert isinstance(comm, ss.NcclCommunicator) == (native and torch.ones(1).is_cuda)
    for op, expected in [("sum", sum(range(world))), ("max", world - 1), ("min", 0)]:
        x = torch.full((3,), rank)
        comm.all_reduce(x, op)
        assert x.tolist() == [expected] * 3
    out = torch.zeros(2)
    comm.reduce_scatter(torch.arange(2.0 * world), out)
    assert out.tolist() == [2 * rank * world, (2 * rank + 1) * world]
    gathered = torch.zeros(world, 1, dtype=torch.int16)
    comm.bounded(1).all_gather(torch.tensor([rank], dtype=torch.int16), gathered)
    assert gathered.flatten().tolist() == list(range(world))
    assert comm.stats()["calls"] - before["calls"] == 5
    with pytest.raises(ValueError, match="contiguous"):
        comm.all_reduce(torch.ones(4)[::2])
    with pytest.raises(ValueError, match=f"expected {world} times"):
        comm.all_gather(out, out)


@WORLDS
@pytest.mark.parametrize("native", [True, False])
def test_collectives(on_ranks, world, native):
    on_ranks(world, collectives, native)


def random_tensors(seed):
    torch.manual_seed(seed)

    def make(dtype, *shape):
        size = torch.Size(shape).numel() * dtype.itemsize
        raw = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
        return raw.view(dtype).view(shape)

    return [
        make(torch.float16, 3),
        make(torch.float32, 1),
        make(torch.int16, 1),
        make(torch.bool, 1),
        torch.ones(0),
        make(torch.float64),
        make(torch.uint8, 1000),
        make(torch.int32, 9, 7),
        make(torch.bfloat16, 40),
        make(torch.float8_e4m3fn, 5),
        make(torch.float4_e2m1fn_x2, 6),
        make(torch.complex64, 3),
    ]


def broadcasts(comm, budget):
    bounded = comm.bounded(budget)
    assert (bounded.inner, bounded.max_chunk_bytes, comm.max_chunk_bytes) == (comm, budget, None)
    tensors = random_tensors(comm.rank)
    if comm.rank < 2:  # The root and a receiver, each with strides of its own.
        tensors[7] = (
            tensors[7].t().contiguous().t() if comm.rank else tensors[7].repeat(1, 2)[:, :7]
        )
    bounded.broadcast(tensors, root=1)
    assert list(map(bits, tensors)) == list(map(bits, random_tensors(1)))
    assert 0 < bounded.stats()["max_message_bytes"] <= budget
    return bounded.stats()


@WORLDS
@pytest.mark.parametrize("budget", [8, 64, 101, 1 << 20])
def test_a_broadcast_copies_bits_within_its_budget(on_ranks, world, budget):
    stats = on_ranks(world, broadcasts, budget)
    assert stats[1]["bytes_sent"] == sum(tensor.nbytes for tensor in random_tensors(0))
    assert budget < 1 << 20 or stats[0]["calls"] == 1


def module_broadcast(comm):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600), nn.BatchNorm1d(4))
        model[1].weight = model[0].weight
        model[2].running_mean.normal_()
        model.packed = nn.Parameter(
            torch.randint(256, (33,), dtype=torch.uint8), requires_grad=False
        )
        return model

    model, counted = build(comm.rank), comm.bounded(1 << 30)
    sst.broadcast_module(model, max_chunk_bytes=1 << 20, comm=counted)
    assert list(map(bits, model.state_dict().values())) == list(
        map(bits, build(0).state_dict().values())
    )
    assert counted.stats()["bytes_sent"] < 1.1 * model[0].weight.nbytes
    assert counted.stats()["max_message_bytes"] == 1 << 20


def test_a_module_is_broadcast_whole_and_a_tied_weight_once(on_ranks):
    on_ranks(2, module_broadcast)


def adamw_of(comm, sizes, dtype=torch.float32, lr=0.1, **options):
    weights = {name: torch.ones(size, dtype=dtype) for name, size in zip("ab", sizes, strict=False)}
    return ss.Optimizer(
        [ss.Group(weights, ss.AdamW(lr=lr))], comm=comm, **{"zero": True, **options}
    )


DISAGREEMENTS = {
    r'"a" is float32 \(5,\).* on rank 1 but float32 \(3,\)': lambda c, odd: adamw_of(
        c, [5, 3] if odd else [3, 5]
    ),
    "bfloat16.* on rank 1 but float16": lambda c, odd: adamw_of(
        c, [3], torch.bfloat16 if odd else torch.float16
    ),
    'rank 1 has weight "b"': lambda c, odd: adamw_of(c, [3, 3] if odd else [3]),
    "lr is 0.2 on rank 1 but 0.1": lambda c, odd: adamw_of(c, [3], lr=0.2 if odd else 0.1),
    "zero is False on rank 1": lambda c, odd: adamw_of(c, [3], zero=not odd),
    "float64": lambda c, odd: adamw_of(c, [3], torch.float64 if odd else torch.float32),
    "lr is 'x'": lambda c, odd: adamw_of(c, [3], lr="x" if odd else 0.1),
    "one or more Group": lambda c, odd: ss.Optimizer([], comm=c) if odd else adamw_of(c, [3]),
    "no rank has its elements 2 to 3": lambda c, odd: plain_adamw(
        {"w": ss.Shard(torch.ones(2), (9,), 2 * c.rank + odd, 2 * c.rank + 2)}, comm=c
    ),
    "no rank has its elements 6 to 9": lambda c, odd: plain_adamw(
        {"w": ss.Shard(torch.ones(2), (9,), 2 * c.rank, 2 * c.rank + 2)}, comm=c
    ),
    "max_chunk_bytes is 128 on rank 1 but 64": lambda c, odd: c.bounded(
        128 if odd else 64
    ).broadcast(torch.ones(9)),
    "max_chunk_bytes is 2": lambda c, odd: c.bounded(2).broadcast(torch.ones(9)),
    "root is 1 on rank 1": lambda c, odd: c.broadcast(torch.ones(9), root=int(odd)),
    r"shape \(5,\).* on rank 1": lambda c, odd: c.broadcast(
        [torch.ones(n) for n in ([5, 3] if odd else [3, 5])]
    ),
    "speaks DLPack": lambda c, odd: c.broadcast([None if odd else torch.ones(1)]),
    "the call is broadcast on rank 1": lambda c, odd: (
        c.broadcast(torch.ones(1)) if odd else adamw_of(c, [3])
    ),
}


def disagreements(comm):
    before = comm.stats()
    for message, call in DISAGREEMENTS.items():
        with pytest.raises(ss.Error, match=message):
            call(comm, comm.rank == 1)
    assert comm.stats() == before


def test_set_up_fails_on_every_rank_before_any_payload_moves(on_ranks):
    on_ranks(3, disagreements)


def closes(comm):
    own = sst.communicator()
    opt = adamw_of(own.bounded(64), [8])
    opt.step({"a": torch.ones(8)})
    own.close()
    own.close()
    with pytest.raises(ss.CommunicationError, match="closed"):
        opt.step({"a": torch.ones(8)})


def test_a_closed_communicator_says_so(on_ranks):
    on_ranks(2, closes)


def against_nccls_rules(comm):
    whole = torch.full((4,), float(comm.rank))
    own, other = whole.view(2, 2)[comm.rank], whole.view(2, 2)[1 - comm.rank]
    with pytest.raises(ValueError, match=f"overlap.* part {comm.rank}"):
        comm.all_gather(other, whole)
    with pytest.raises(ValueError, match="overlap"):
        comm.reduce_scatter(whole, whole[1:3])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        whole.add_(1)
        with pytest.raises(ValueError, match="CUDA graph cannot capture"):
            comm.all_reduce(whole)
    comm.all_gather(own, whole)
    assert whole.tolist() == [0, 0, 1, 1]


@pytest.mark.gpu
def test_what_nccl_leaves_undefined_is_refused():
    run_on_ranks("cuda", 2, against_nccls_rules)


def on_the_per_thread_stream(_):
    comm, x = sst.communicator(), torch.zeros(1 << 20)  # NCCL's own thread makes a first call.
    x.fill_(0).mul_(1)
    with torch.cuda.stream(torch.cuda.ExternalStream(2)):
        for total in 4, 16:
            delay()
            x.fill_(total / 4)
            comm.all_reduce(x)
            assert x.mul_(2).unique().tolist() == [total]
    comm.close()


@pytest.mark.gpu
def test_a_collective_keeps_its_place_on_the_per_thread_stream():
    run_on_ranks("cuda", 2, on_the_per_thread_stream)


def test_a_setting_that_lifts_the_deadline_warns(monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.warns(RuntimeWarning, match="unset it"), pytest.raises(ValueError, match="the id"):
        ss.NcclCommunicator(b"", 0, 1, "cuda:0")


@pytest.mark.gpu
@pytest.mark.slow_on_gpu
def test_nccl_starts_and_ends_without_torch():
    code = """
import sys, numpy as np, shardstep as ss
try:
    ss.NcclCommunicator(ss.nccl_unique_id(), 0, 2, "cuda:0", timeout=2)
except ss.CommunicationError as error:
    print(error)
comm = ss.NcclCommunicator(ss.nccl_unique_id(), 0, 1, 0)
weight = ss.zeros((2,), device=comm.device)
opt = ss.Optimizer([ss.Group({"w": weight}, ss.AdamW(lr=0.5))], comm=comm, zero=True)
opt.step({"w": ss.from_dlpack(np.ones(2, np.float32)).to(comm.device)})
print(np.asarray(weight).round(3), "torch" in sys.modules)
"""
    printed = run_python("-c", code, env={**os.environ, **LOOPBACK}).stdout
    assert "start-up did not finish within 2 s" in printed
    assert "[-0.5 -0.5] False" in printed
