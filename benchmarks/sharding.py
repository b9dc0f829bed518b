"""What a sharded step holds and sends, from its plans, checked by a run on two ranks."""

import itertools
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.spawn import start_processes

import shardstep as ss
import shardstep.torch as sst
from shardstep._core import forecast
from shardstep.torch._dtensor import box_at
from timing import Call, header, once, row
from workloads import WORKLOADS

Tensors = list[tuple[tuple[int, ...], str, str]]
Placed = tuple[tuple[int, ...], str, tuple[int, ...], list[Any]]  # With a mesh and placements.


def tensors_of(name: str, algorithm: str, others: bool = True) -> Tensors:
    workload = WORKLOADS[name]
    vectors = [(shape, "float32", "adamw") for shape in workload.others if others]
    return vectors + [(shape, "float32", algorithm) for shape in workload.matrices]


def over_mean(values: list[float]) -> str:
    return f"{max(values) / statistics.mean(values):.3f}"


def over_best(plan: dict[str, Any]) -> str:
    return f"{max(plan['work']) / max(statistics.mean(plan['work']), plan['largest_work']):.3f}"


def zero_table() -> None:
    header(
        "ZeRO",
        "ranks",
        "most state over 1/N",
        "traffic over a reduce-scatter and all-gather",
        "calls",
    )
    for name, algorithm in (
        ("llama1b", "adamw"),
        ("llama1b", "muon"),
        ("lora", "adamw"),
        ("lora", "muon"),
    ):
        for ranks in 2, 4, 8:
            plan = forecast(tensors_of(name, algorithm), ranks, True)
            ideal = 2 * 4 * sum(plan["elements"]) * (ranks - 1) / ranks
            row(
                f"{name}, {algorithm}",
                ranks,
                over_mean(plan["state_bytes"]),
                f"{max(plan['bytes_sent']) / ideal:.3f}",
                plan["calls"],
            )


def flat_table() -> None:
    header(
        "flat Muon",
        "ranks",
        "most bytes sent an element held",
        "calls",
        "slowest over best",
    )
    for name in "llama1b", "lora", "experts":
        for ranks in 2, 4, 8, 64, 1024:
            plan = forecast(tensors_of(name, "muon", others=False), ranks, False)
            sent = max(b / n for b, n in zip(plan["bytes_sent"], plan["elements"], strict=True))
            row(name, ranks, sent, plan["calls"], over_best(plan))


def mesh_plan(tensors: list[Placed]) -> tuple[dict[str, Any], float]:
    """Return the plan, and the seconds that it took. Tensors of one shape are placed alike."""
    boxes = []
    for shape, (sizes, placements) in {shape: rest for shape, _, *rest in tensors}.items():
        places = itertools.product(*map(range, sizes))
        boxes.append(
            (shape, [box for at in places if (box := box_at(shape, placements, sizes, at))])
        )
    listed = [(shape, "bfloat16", algorithm) for shape, algorithm, *_ in tensors]
    start = time.perf_counter()
    plan = forecast(listed, len(boxes[0][1]), False, boxes)
    return plan, time.perf_counter() - start


def llama_70b(layers: int) -> list[Placed]:
    """FSDP 64 x TP 8. The attention's output is cut like its queries, since it has their shape."""
    columns = (64, 8), [_StridedShard(0, split_factor=8), Shard(0)]
    rows, norm = ((64, 8), [Shard(0), Shard(1)]), ((64, 8), [Shard(0), Replicate()])
    block: list[Placed] = [
        ((n, 8192), "muon", *columns) for n in (8192, 1024, 1024, 8192, 28672, 28672)
    ]
    block += [((8192, 28672), "muon", *rows), *[((8192,), "adamw", *norm)] * 2]
    return block * layers + [((128256, 8192), "adamw", *columns)] * 2 + [((8192,), "adamw", *norm)]


def experts_256(layers: int) -> list[Placed]:
    """FSDP 8 x EP 32 for experts of 2048 by 7168, and FSDP 256 for the rest."""
    experts, dense = ((8, 32), [_StridedShard(0, split_factor=32), Shard(0)]), ((256,), [Shard(0)])
    block: list[Placed] = [
        ((256, *sides), "muon", *experts) for sides in [(2048, 7168)] * 2 + [(7168, 2048)]
    ]
    block += [((7168, 7168), "muon", *dense)] * 4 + [((256, 7168), "muon", *dense)]
    return block * layers + [((7168,), "adamw", *dense)] * 2 * layers


def mesh_table() -> None:
    header(
        "on a mesh",
        "tensors",
        "calls",
        "most bytes sent an element held",
        "most state over 1/N",
        "slowest over best",
        "planning, s",
    )
    for title, model, depths in (
        ("70 B Llama", llama_70b, (20, 80)),
        ("256 experts", experts_256, (15, 58)),
    ):
        for layers in depths:
            plan, seconds = mesh_plan(tensors := model(layers))
            sent = max(b / n for b, n in zip(plan["bytes_sent"], plan["elements"], strict=True))
            shares = over_mean(plan["state_bytes"]), over_best(plan)
            row(f"{title}, {layers} layers", len(tensors), plan["calls"], sent, *shares, seconds)


def plan_table() -> None:
    zero_table()
    flat_table()
    mesh_table()
    many = (tensors_of("llama1b", "muon", others=False) * 90)[:10_000]
    header("planning 10,000 matrices, ms", "flat", "ZeRO")
    for ranks in 8, 64, 1024:
        cells = []
        for zero in False, True:
            start = time.perf_counter()
            forecast(many, ranks, zero)
            cells.append(round(1e3 * (time.perf_counter() - start)))
        row(f"{ranks} ranks", *cells)


def real_step(comm: ss.Communicator, name: str, zero: bool) -> list[object]:
    tensors = tensors_of(name, "muon", others=zero)
    weights: dict[str, dict[str, Any]] = {}
    gradients = {}
    for index, (shape, _, algorithm) in enumerate(tensors):
        whole = torch.randn(shape, device="cuda")
        weight: Any = whole if zero else ss.FlatLayout(shape, 2).partition(whole, comm.rank)
        weights.setdefault(algorithm, {})[str(index)] = weight
        gradients[str(index)] = torch.randn(shape if zero else weight.local.shape, device="cuda")
    # The ranks compare each group's options, and the forecast counts one group for each rule.
    groups = [
        ss.Group(named, ss.Muon() if algorithm == "muon" else ss.AdamW())
        for algorithm, named in weights.items()
    ]
    opt = ss.Optimizer(groups, max_grad_norm=1.0, comm=comm, zero=zero)
    before = comm.stats()
    if opt.step(gradients).skipped:
        raise SystemExit("the step was skipped")
    calls, sent = (comm.stats()[key] - before[key] for key in ("calls", "bytes_sent"))
    state = sum(
        4 * each.shape[0] for name in gradients for each in opt.state(name).values() if each.shape
    )
    plan = forecast(tensors, 2, zero)
    if (calls, sent, state) != (
        plan["calls"],
        plan["bytes_sent"][comm.rank],
        plan["state_bytes"][comm.rank],
    ):
        raise SystemExit(
            f"{name} made {calls} calls, sent {sent} bytes and held {state}, unlike its plan"
        )
    return [f"{name}, {'ZeRO' if zero else 'flat'}", calls, sent, state]


def broadcast_times(comm: ss.Communicator) -> list[float]:
    tensors = [
        torch.full(shape, float(comm.rank), device="cuda") for shape in WORKLOADS["gpt2"].shapes
    ]
    comm.broadcast(tensors)
    if any(tensor.any() for tensor in tensors):
        raise SystemExit("the broadcast did not arrive")
    calls: list[Call] = [
        lambda: comm.broadcast(tensors),
        lambda: [dist.broadcast(tensor, 0) for tensor in tensors],
    ]

    def slowest(call: Call) -> float:
        dist.all_reduce(torch.zeros(1))
        elapsed = torch.tensor(once(call)[1])
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return float(elapsed)

    samples = [[slowest(call) for call in calls] for _ in range(42)][1:]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def rank_main(rank: int, folder: str) -> None:
    # NCCL lets ranks share a card if each seems to be on a host of its own.
    os.environ.update(
        NCCL_HOSTID=f"rank{rank}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{folder}/store", rank=rank, world_size=2)
    comm = sst.communicator()
    steps = [real_step(comm, name, zero) for name in ("llama1b", "lora") for zero in (True, False)]
    ours, theirs = broadcast_times(comm)
    if rank == 0:
        header("two ranks on one card, as planned", "calls", "bytes sent", "bytes of state")
        for cells in steps:
            row(*cells)
        header("broadcast over loopback, ms", "shardstep", "torch", "speed-up")
        row("gpt2", ours, theirs, f"{theirs / ours:.2f}x")
    comm.close()
    dist.destroy_process_group()


def real_table() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start_processes(rank_main, (folder,), nprocs=2)  # type: ignore[no-untyped-call]
