"""Train a small character-level GPT with guarded Muon, on the GPU if there is one.

Under `torchrun` the ranks share each batch, and shard the optimizer with ZeRO or --fsdp. With
--vocab-parallel they all take the whole batch, and share the embedding, the head and the loss.
"""

import argparse
import copy
import math
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardstep as ss
import shardstep.torch as sst
from corpus import encode, read_text
from gpt import CONTEXT, GPT
from launch import RANK, RANKS, start, stop

BATCH = 32
NORMUON = {"normuon_beta": 0.95, "cautious_decay": True}


def make_optimizer(model: GPT, **options: Any) -> sst.Muon:
    return sst.Muon.for_model(model, lr=0.02, adamw={"lr": 3e-3}, max_grad_norm=1.0, **options)


class TorchOptimizers:
    """The same step in plain torch, to compare with. It cannot split the fused QKV."""

    def __init__(self, model: GPT) -> None:
        groups: dict[str, list[dict[str, Any]]] = {"muon": [], "adamw": []}
        for group in make_optimizer(model).param_groups:
            keys = "params", "lr", "weight_decay"
            groups[group["algorithm"]].append({key: group[key] for key in keys})
        self.params = list(model.parameters())
        self.each = [
            torch.optim.Muon(groups["muon"]),
            torch.optim.AdamW(groups["adamw"], fused=True),
        ]
        self.param_groups = [group for opt in self.each for group in opt.param_groups]

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.params, 1.0)
        for opt in self.each:
            opt.step()


def backward(model: GPT, data: Tensor, rank: int = 0, ranks: int = 1) -> Tensor:
    """Set the gradients from this rank's share of a batch. The ranks' mean is the batch's loss."""
    model.zero_grad()
    batch = data.unfold(0, CONTEXT + 1, 1)[
        torch.randint(len(data) - CONTEXT, (BATCH,))[rank::ranks]
    ]
    loss = model.loss(model(batch[:, :-1]), batch[:, 1:])
    loss = loss * (len(batch) * ranks / BATCH)
    torch.autograd.backward(loss)
    return loss.detach()


def decay(opt: sst.Muon | TorchOptimizers, step: int, steps: int) -> None:
    """Hold the rates for half of the run, then take them down in a line."""
    for group in opt.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * min(
            1, 2 * (steps - step + 1) / steps
        )


def resume(opt: sst.Muon, folder: Path | None, letters: list[str]) -> int:
    """Load the folder's checkpoint, if it has one, and return the steps that are done."""
    if folder is None or not (folder / "manifest.json").exists():
        return 0
    extra = opt.load(folder)
    if not isinstance(extra, dict) or extra.get("letters") != letters:
        raise SystemExit(f"{str(folder)!r} was trained on a text with other characters")
    torch.set_rng_state(extra["random"])
    print(f"resumed after step {extra['step']}")
    return int(extra["step"])


def train(
    model: GPT, opt: sst.Muon, letters: list[str], data: Tensor, args: argparse.Namespace
) -> None:
    steps, inject_nan = args.steps, args.inject_nan
    last = min(args.stop_after or steps, steps)
    opt.spike_sigmas, saving = args.spike_sigmas, None
    for step in range(resume(opt, args.checkpoint, letters) + 1, last + 1):
        decay(opt, step, steps)
        # A damaged file reads as one character, over and over.
        text = torch.full_like(data, len(letters) - 1) if step == args.poison else data
        loss = backward(model, text) if args.vocab_parallel else backward(model, text, RANK, RANKS)
        gradient = model.get_parameter("blocks.1.up.weight").grad
        if step == inject_nan and RANK == RANKS - 1 and gradient is not None:
            gradient.mul_(torch.nan)
        opt.step()
        if args.checkpoint and (step % args.save_every == 0 or step == last):
            extra = {"step": step, "letters": letters, "random": torch.get_rng_state()}
            saving = opt.save(args.checkpoint, extra, wait=False)
        # Reading a report waits for the device, so most steps do not.
        if (step % 25 == 0 or step in (1, last, inject_nan, args.poison)) and (
            report := opt.report
        ):
            if dist.is_initialized():
                dist.all_reduce(loss.div_(RANKS))
            outcome = f"gradient norm {report.grad_norm:.2f}"
            if report.reason == "spike":
                outcome = f"skipped: a spike, with {outcome}"
            elif report.skipped:
                outcome = f"skipped: {report.reason} in {', '.join(report.nonfinite_names)}"
            print(f"step {step:4}/{steps}  loss {loss:.3f}  {outcome}", flush=True)
    if saving:
        saving.result()  # An earlier one's failure has been raised by the save after it.
    print(f"skipped steps: {opt.skipped_steps}")


@torch.no_grad()
def sample(model: GPT, ids: Tensor, letters: list[str]) -> str:
    for _ in range(300):
        odds = (model(ids[None, -CONTEXT:])[0, -1] / 0.7).softmax(0)
        ids = torch.cat([ids, torch.multinomial(odds, 1)])
    text = (letters[i] for i in ids.tolist())
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)


def milliseconds(
    trained: GPT, data: Tensor, make: Callable[[GPT], sst.Muon | TorchOptimizers]
) -> float:
    """Return the median time of an optimizer's step on a copy of the model, after a first."""
    model = copy.deepcopy(trained)
    opt, times = make(model), list[float]()
    wait = torch.cuda.synchronize if data.is_cuda else torch.cpu.synchronize
    # Without bfloat16 instructions, one step of torch's Muon takes a CPU over a second.
    while len(times) < 15 and sum(times[1:]) < 0.5:
        backward(model, data)
        wait()
        began = time.perf_counter()
        opt.step()
        wait()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[1:])


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="in any encoding, up to 64 MiB (default: Python's reference)",
    )
    parser.add_argument("--encoding", help="of the text, if the guess is wrong")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--inject-nan", type=int, metavar="STEP", help="put a NaN in one gradient")
    parser.add_argument("--poison", type=int, metavar="STEP", help="train on one damaged batch")
    parser.add_argument(
        "--spike-sigmas", type=float, metavar="K", help="skip spikes from step 65 on"
    )
    parser.add_argument("--normuon", action="store_true", help="NorMuon, with cautious decay")
    parser.add_argument(
        "--fsdp", action="store_true", help="under torchrun: FSDP2 in place of ZeRO"
    )
    parser.add_argument(
        "--vocab-parallel",
        action="store_true",
        help="a tied table, with its rows spread over the ranks",
    )
    parser.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="save there, and resume on any ranks"
    )
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="as if pre-empted")
    args = parser.parse_args()
    if args.save_every < 1 or (args.stop_after is not None and args.stop_after < 1):
        parser.error("--save-every and --stop-after must be at least 1")
    if args.steps < 1 or (args.inject_nan is not None and not 1 <= args.inject_nan <= args.steps):
        parser.error("--steps must be at least 1, and --inject-nan between 1 and --steps")
    if args.spike_sigmas is not None and not 3 <= args.spike_sigmas < math.inf:
        parser.error("--spike-sigmas must be at least 3")
    if args.poison is not None and not 1 <= args.poison <= args.steps:
        parser.error("--poison must be between 1 and --steps")
    if RANKS > BATCH or (args.fsdp and "RANK" not in os.environ):
        parser.error(f"--fsdp needs torchrun, and a batch feeds at most {BATCH} ranks")
    return args


def main() -> None:
    args = arguments()
    device = start()
    torch.manual_seed(0)
    letters, data = encode(read_text(args.text, args.encoding))
    trained, data = GPT(len(letters), args.vocab_parallel).to(device), data.to(device)
    size = sum(param.numel() for param in trained.parameters())
    print(f"{len(data):,} characters, {len(letters)} distinct; {size:,} parameters on {device}")
    sharded = args.fsdp or (args.vocab_parallel and RANKS > 1)
    if sharded:
        mesh = init_device_mesh(device, (RANKS,))
        spread = set(trained.tokens.parameters() if args.vocab_parallel and RANKS > 1 else ())
        for module in [*trained.blocks, trained]:
            fully_shard(module, mesh=mesh, ignored_params=spread)
    opt = make_optimizer(trained, zero=not sharded, **(NORMUON if args.normuon else {}))
    try:
        train(trained, opt, letters, data, args)
    except ss.CheckpointError as error:
        raise SystemExit(str(error)) from None
    weights = get_model_state_dict(trained, options=StateDictOptions(full_state_dict=True))
    stop()
    if RANK > 0:
        return

    model = GPT(len(letters), args.vocab_parallel).to(device)
    model.load_state_dict(weights)
    print(f"\n{sample(model, data[:8], letters)}\n")
    ours, theirs = (milliseconds(model, data, make) for make in (make_optimizer, TorchOptimizers))
    print(f"optimizer step, in one process: shardstep {ours:.2f} ms, torch {theirs:.2f} ms")


if __name__ == "__main__":
    main()
