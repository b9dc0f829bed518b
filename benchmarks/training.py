"""GPT-2 small, trained end to end under our optimizers and under torch's."""

import importlib
import statistics

import torch
from torch import nn

import shardstep.torch as sst
from timing import TORCHS_DECAY, Call, clipped, free_bytes, header, once, row, torch_muon_and_adamw

BATCH, CONTEXT, STEPS = 8, 1024, 10
LR, ADAMW = 0.02, {"lr": 3e-4, "weight_decay": TORCHS_DECAY}


def ours(model: nn.Module, rule: str) -> Call:
    if rule == "AdamW":
        return sst.AdamW(model.parameters(), ADAMW["lr"], max_grad_norm=1.0).step
    # torch's Muon does not know that GPT-2 stores its matrices transposed, nor split its QKV.
    upright = {"*.c_*.weight": {"transposed": False}}
    return sst.Muon.for_model(
        model, lr=LR, adamw=ADAMW, routing="basic", overrides=upright, max_grad_norm=1.0
    ).step


def theirs(model: nn.Module, rule: str) -> Call:
    if rule == "Muon":
        return torch_muon_and_adamw(model, model.get_submodule("transformer.h"), ADAMW["lr"], lr=LR)
    adamw = torch.optim.AdamW(model.parameters(), ADAMW["lr"], fused=True)
    return clipped(model.parameters(), adamw)


def train(rule: str, who: str) -> tuple[float, float, float]:
    """Return tokens a second, the peak GiB, and the loss after the first steps."""
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    free, reserved = free_bytes(), torch.cuda.memory_reserved()
    with torch.device("cuda"):
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        model = transformers.GPT2LMHeadModel(config)
        odds = 1 / torch.arange(1.0, config.vocab_size + 1)
        batches = torch.multinomial(odds.expand(STEPS * BATCH, -1), CONTEXT, replacement=True)
    step, losses = (ours if who == "shardstep" else theirs)(model, rule), []
    torch.cuda.reset_peak_memory_stats()

    def epoch() -> None:
        for ids in batches.view(STEPS, BATCH, CONTEXT):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
            step()
            model.zero_grad()
            losses.append(loss.detach())

    times = [once(epoch)[1] for _ in range(4)][1:]
    # Our tables and the libraries' own memory lie outside torch's allocator.
    outside = free - free_bytes() - (torch.cuda.memory_reserved() - reserved)
    peak = (torch.cuda.max_memory_allocated() + outside) / 2**30
    return 1e3 * batches.numel() / statistics.median(times), peak, float(losses[STEPS - 1])


def table() -> None:
    header("GPT-2 small", "optimizer", "tokens a second", "speed-up", "peak GiB", f"loss {STEPS}")
    for who in "torch", "shardstep":  # Loading the kernels takes memory too.
        train("Muon", who)
    for rule in "AdamW", "Muon":
        results = {who: train(rule, who) for who in ("torch", "shardstep")}
        for who, (rate, peak, loss) in results.items():
            row(rule, who, f"{rate:,.0f}", f"{rate / results['torch'][0]:.3f}x", peak, loss)
        if abs(results["shardstep"][2] / results["torch"][2] - 1) > 0.01:
            raise SystemExit(f"the loss under {rule} differs from torch's by more than 1%")
