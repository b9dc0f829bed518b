"""AdamW with clipping, against `clip_grad_norm_` and torch's fused AdamW."""

import torch

import shardstep.torch as sst
from timing import Model, bytes_per_ms, check, header, row
from workloads import WORKLOADS

# The gradient is read twice. The master weight and two moments are read and written.
BYTES = {torch.float32: 32, torch.bfloat16: 28}


def run(name: str, dtype: torch.dtype, device: str) -> None:
    model, twin = (Model(WORKLOADS[name].shapes, dtype, device) for _ in range(2))
    ours = sst.AdamW(model.params, max_grad_norm=1.0)
    narrow = dtype != torch.float32
    masters = [param.detach().float() if narrow else param for param in twin.params]
    wide_gradients = [torch.zeros_like(master) for master in masters if narrow]
    for master, gradient in zip(masters, wide_gradients, strict=False):
        master.grad = gradient
    theirs = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def torch_step() -> None:
        if narrow:
            torch._foreach_copy_(
                wide_gradients, [p.grad for p in twin.params if p.grad is not None]
            )
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        theirs.step()
        if narrow:
            torch._foreach_copy_(list[torch.Tensor](twin.params), masters)

    ours.step()
    torch_step()
    check("a weight", model.params, masters, max(1e-5, torch.finfo(dtype).eps / 2))
    # torch sums the norm in float32, which on the CPU costs it several digits.
    check(
        "a first moment",
        [ours.state[p]["exp_avg"] for p in model.params],
        [theirs.state[p]["exp_avg"] for p in masters],
        1e-5 if device == "cuda" else 1e-2,
    )

    host, wall = model.time(ours.step)
    peer = twin.time(torch_step)[1]
    cells = [f"{name}, {str(dtype).removeprefix('torch.')}", wall, peer, f"{peer / wall:.2f}x"]
    if device == "cuda":
        floor = BYTES[dtype] * model.elements / bytes_per_ms()
        cells += [floor, f"{wall / floor:.3f}", host, model.time_on_device(ours.step)]
    row(*cells)


def gpu_table() -> None:
    header("AdamW, ms", "shardstep", "torch", "speed-up", "floor", "over floor", "host", "device")
    for name in ["llama1b", "gpt2", "lora"]:
        run(name, torch.float32, "cuda")
    run("llama1b", torch.bfloat16, "cuda")


def cpu_table() -> None:
    header("AdamW on the CPU, ms", "shardstep", "torch", "speed-up")
    run("gpt2", torch.float32, "cpu")
