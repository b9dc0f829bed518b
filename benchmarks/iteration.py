"""A whole training iteration under each stack of a precision, an optimizer and a head."""

import importlib
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import shardstep.torch as sst
from head import Loss, fused_peers, plain
from llama import VOCABULARY, Llama
from timing import TORCHS_DECAY, Call, clipped, free_bytes, header, once, row, torch_muon_and_adamw

BATCH, CONTEXT, STEPS, EPOCHS, LR = 4, 2048, 10, 4, 3e-4
MUON: dict[str, Any] = {"lr": LR, "adjust_lr_fn": "match_rms_adamw"}


class Stack(NamedTuple):
    rule: str
    label: str
    dtype: torch.dtype  # Of the weights. With float32 the model runs under autocast.
    make_step: Callable[[Llama], Call]
    head: Loss


def torch_adamw(model: Llama) -> Call:
    return clipped(model.parameters(), torch.optim.AdamW(model.parameters(), LR, fused=True))


def flash_adamw(model: Llama) -> Call:
    return clipped(
        model.parameters(), importlib.import_module("flashoptim").FlashAdamW(model.parameters(), LR)
    )


def torch_muon(model: Llama) -> Call:
    return torch_muon_and_adamw(model, model.blocks, LR, **MUON)


def ours(rule: str, dtype: torch.dtype, moments: str, bits: int) -> Stack:
    options: dict[str, Any] = {"moments": moments, "master_bits": bits, "max_grad_norm": 1.0}

    def make(model: Llama) -> Call:
        if rule == "AdamW":
            return sst.AdamW(model.parameters(), LR, **options).step
        return sst.Muon.for_model(
            model, adamw={"weight_decay": TORCHS_DECAY}, **MUON, **options
        ).step

    label = "float32" if dtype == torch.float32 else f"bfloat16, {moments} moments, {bits} bits"
    return Stack(rule, f"shardstep: {label}", dtype, make, sst.linear_cross_entropy)


def stacks() -> list[Stack]:
    """Each rule's first is torch's."""
    wide, narrow = torch.float32, torch.bfloat16
    compiled_head = torch.compile(plain)
    heads = {"compiled loss": compiled_head} | fused_peers()
    return [
        Stack("AdamW", "torch: float32, compiled loss", wide, torch_adamw, compiled_head),
        *(
            Stack("AdamW", f"flashoptim: bfloat16, {name}", narrow, flash_adamw, head)
            for name, head in heads.items()
            if importlib.util.find_spec("flashoptim")
        ),
        ours("AdamW", wide, "float32", 32),
        ours("AdamW", narrow, "bfloat16", 24),
        ours("AdamW", narrow, "packed", 24),
        ours("AdamW", narrow, "packed", 16),
        Stack("Muon", "torch: float32, compiled loss", wide, torch_muon, compiled_head),
        ours("Muon", wide, "float32", 32),
        ours("Muon", narrow, "bfloat16", 24),
    ]


def train(stack: Stack, steps: int, epochs: int) -> tuple[float, float, float]:
    """Return an iteration's milliseconds after the first epoch, the peak GiB, and the last loss."""
    torch.manual_seed(0)
    free, reserved = free_bytes(), torch.cuda.memory_reserved()
    with torch.device("cuda"):
        model = Llama().to(stack.dtype)
        odds = 1 / torch.arange(1.0, VOCABULARY + 1)
        ids = torch.multinomial(odds, epochs * steps * BATCH * (CONTEXT + 1), replacement=True)
    for block in model.blocks:
        block.compile()
    step, losses = stack.make_step(model), []
    batches = iter(ids.view(-1, BATCH, CONTEXT + 1))
    torch.cuda.reset_peak_memory_stats()

    def epoch() -> None:
        for _, batch in zip(range(steps), batches, strict=False):
            with torch.autocast("cuda", torch.bfloat16, enabled=stack.dtype == torch.float32):
                hidden = model(batch[:, :-1]).flatten(0, 1)
                loss = stack.head(hidden, model.tokens.weight, batch[:, 1:].flatten())
            torch.autograd.backward(loss)
            step()
            model.zero_grad()
            losses.append(loss.detach())

    times = [once(epoch)[1] / steps for _ in range(epochs)]
    outside = free - free_bytes() - (torch.cuda.memory_reserved() - reserved)
    peak = (torch.cuda.max_memory_allocated() + outside) / 2**30
    last = torch.stack(losses[-steps:]).float().mean()
    return statistics.median(times[1:]), peak, float(last)


def table() -> None:
    header("a whole iteration", "stack", "ms", "peak GiB", "loss")
    expected: dict[str, float] = {}
    for stack in stacks():
        train(stack, 1, 2)  # Compiled kernels take memory too.
        milliseconds, peak, loss = train(stack, STEPS, EPOCHS)
        row(stack.rule, stack.label, f"{milliseconds:.1f}", f"{peak:.1f}", f"{loss:.3f}")
        reference = expected.setdefault(stack.rule, loss)
        if stack.label.startswith("shardstep") and not abs(loss / reference - 1) <= 0.01:
            raise SystemExit(f"the loss under {stack.label} differs from torch's by more than 1%")
