"""AdamW on bfloat16 weights in each format of state, against flashoptim if it is installed."""

import gc
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

import shardstep.torch as sst
from timing import Model, bytes_per_ms, check, clipped, header, row
from workloads import WORKLOADS

FORMATS = [("float32", 32), ("bfloat16", 24), ("packed", 24), ("packed", 16)]
MOMENT_BYTES = {"float32": 8, "bfloat16": 4, "packed": 2}
LR = 0.01

Make = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]


def ours(options: dict[str, Any]) -> Make:
    return lambda params: sst.AdamW(params, LR, max_grad_norm=1.0, **options)


def measure(make: Make, clips: bool) -> tuple[float, float, float, int]:
    """Return a step's ms in all and on the GPU, bytes of state an element, and elements."""
    model = Model(WORKLOADS["llama1b"].shapes, torch.bfloat16, "cuda")
    masters = [param.detach().float() for param in model.params]
    for master, param in zip(masters, model.params, strict=True):
        master.grad = None if param.grad is None else param.grad.float()
    torch.nn.utils.clip_grad_norm_(masters, 1.0)
    torch.optim.AdamW(masters, LR, fused=True).step()
    gc.collect()
    before, opt = torch.cuda.memory_allocated(), make(model.params)
    step = opt.step if clips else clipped(model.params, opt)
    step()
    state = (torch.cuda.memory_allocated() - before) / model.elements
    check("a weight", model.params, masters, torch.finfo(torch.bfloat16).eps / 2)
    return model.time(step)[1], model.time_on_device(step), state, model.elements


def table() -> None:
    header(
        "llama1b, ms",
        "bytes a parameter",
        "step",
        "floor",
        "over floor",
        "lead over flashoptim",
        "device",
        "over floor",
    )
    peer = None
    if importlib.util.find_spec("flashoptim"):
        flash = importlib.import_module("flashoptim").FlashAdamW
        peer, device, state, _ = measure(lambda params: flash(params, LR), clips=False)
        row("flashoptim", 4 + state, peer, "", "", "", device, "")
    for moments, bits in FORMATS:
        wall, device, state, elements = measure(
            ours({"moments": moments, "master_bits": bits}), clips=True
        )
        # The gradient is read twice. The master and the moments are read and written.
        floor = (4 + 2 * (bits // 8 + MOMENT_BYTES[moments])) * elements / bytes_per_ms()
        lead = f"{peer / wall:.2f}x" if peer else ""
        row(
            f"{moments}, {bits}",
            4 + state,
            wall,
            floor,
            f"{wall / floor:.3f}",
            lead,
            device,
            f"{device / floor:.3f}",
        )
