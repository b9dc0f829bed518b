"""Muon with clipping in float32, against `torch.optim.Muon` and gram-newton-schulz."""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from unittest import mock

import torch

import shardstep.torch as sst
from timing import (
    Model,
    bytes_per_ms,
    check,
    clipped,
    header,
    once,
    operations_per_ms,
    row,
)
from workloads import WORKLOADS, Shape

NAMES = ["gpt2", "llama1b", "llama8b-4", "experts"]


def our_muon(model: Model) -> torch.optim.Optimizer:
    return sst.Muon(model.params, lr=0.02, weight_decay=0, max_grad_norm=1.0)


def torch_muon(model: Model) -> torch.optim.Optimizer:
    return torch.optim.Muon(model.params, lr=0.02, weight_decay=0)


def gram_muon(model: Model) -> torch.optim.Optimizer:
    """With torch's coefficients and scale, which cost the same as its own."""

    def scaled(lr: float, shape: Shape) -> float:
        return lr * math.sqrt(max(1, shape[-2] / shape[-1]))

    torch._dynamo.config.recompile_limit = 256  # It compiles for each shape.
    made: torch.optim.Optimizer = importlib.import_module("gram_newton_schulz").Muon(
        model.params,
        lr=0.02,
        weight_decay=0,
        adjust_lr=scaled,
        ns_coefficients=[(3.4445, -4.775, 2.0315)] * 5,
        gram_newton_schulz_restart_iterations=[2],
    )
    return made


def run(name: str) -> None:
    shapes = WORKLOADS[name].matrices
    model = Model(shapes, torch.float32, "cuda")
    before = [param.detach().clone() for param in model.params]
    ours = our_muon(model)
    torch.cuda.reset_peak_memory_stats()
    first = once(ours.step)[1]
    scratch = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30

    def update_of(stepped: Model) -> list[torch.Tensor]:
        return [new.detach() - old for new, old in zip(stepped.params, before, strict=True)]

    update = update_of(model)

    def time_of(make: Callable[[Model], torch.optim.Optimizer], clips: bool) -> float:
        """Of another optimizer, once its first update has matched ours."""
        twin = Model(shapes, torch.float32, "cuda")
        opt = make(twin)
        step = opt.step if clips else clipped(twin.params, opt)
        step()
        check("an update", update, update_of(twin), 0.05)  # torch iterates in bfloat16.
        return twin.time(step)[1]

    peers = [torch_muon, *([gram_muon] if importlib.util.find_spec("gram_newton_schulz") else [])]
    cells: list[object] = []
    host, wall = model.time(ours.step)
    device = model.time_on_device(ours.step)
    with mock.patch.dict(os.environ, SHARDSTEP_PRODUCTS="cublas"):
        plain = time_of(our_muon, clips=True)
    for peer in peers:
        theirs = time_of(peer, clips=False)
        cells += [theirs, f"{theirs / wall:.2f}x"]
    cells += [""] * (4 - len(cells))

    operations = sum(6 * max(shape) * min(shape) ** 2 + 14 * min(shape) ** 3 for shape in shapes)
    floor = 32 * model.elements / bytes_per_ms() + operations / operations_per_ms()
    row(name, wall, plain, *cells, floor, host, device, round(first), scratch)


def table() -> None:
    peers = "torch", "speed-up", "gram-newton-schulz", "speed-up"
    costs = "floor", "host", "device", "first step", "scratch, GiB"
    header("Muon, ms", "shardstep", "cuBLASLt only", *peers, *costs)
    for name in NAMES:
        run(name)
