"""The calls around a step, in turns with torch's fused AdamW. The host bounds them all."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import shardstep.torch as sst
from timing import Call, Model, check, header, once, row
from workloads import WORKLOADS, Shape

FLOATS = 1_000_000


def in_turns(title: str, ours: Call, theirs: Call, turns: int) -> None:
    samples = [(once(ours)[1], once(theirs)[1]) for _ in range(turns + 1)][1:]
    own, peer = map(statistics.median, zip(*samples, strict=True))
    row(title, own, peer, own / peer)


def starting(make: Callable[[], torch.optim.Optimizer]) -> Call:
    return lambda: make().step()


def run(name: str, shapes: Sequence[Shape], device: str) -> None:
    model, twin = (Model(shapes, torch.float32, device) for _ in range(2))
    module = torch.nn.ParameterList(model.params)
    ours, theirs = sst.AdamW(model.params), torch.optim.AdamW(twin.params, fused=True)
    for opt in ours, theirs:
        opt.step()
    saved = [copy.deepcopy(opt.state_dict()) for opt in (ours, theirs)]
    ours.load_state_dict(saved[1])
    moments = [[opt.state[p]["exp_avg"] for p in opt.state] for opt in (ours, theirs)]
    check("a loaded moment", moments[0], moments[1], 0)

    name = f"{name}, {len(shapes)} tensors"
    in_turns(f"state_dict: {name}", ours.state_dict, theirs.state_dict, 50)
    in_turns(
        f"load_state_dict: {name}",
        lambda: ours.load_state_dict(saved[0]),
        lambda: theirs.load_state_dict(saved[1]),
        9,
    )
    peer = starting(lambda: torch.optim.AdamW(twin.params, fused=True))
    own = starting(lambda: sst.AdamW(model.params))
    in_turns(f"constructor and first step: {name}", own, peer, 5)
    own = starting(lambda: sst.AdamW.for_model(module))
    in_turns(f"for_model and first step: {name}", own, peer, 5)


def with_a_long_list(device: str) -> None:
    extra = {"losses": torch.rand(FLOATS, dtype=torch.float64).tolist()}
    opt = sst.AdamW(Model([(8, 8)], torch.float32, device).params)
    with tempfile.TemporaryDirectory() as folder:
        opt.save(folder, extra)
        if opt.load(folder) != extra:
            raise SystemExit("extra has changed on its way through a checkpoint")
        in_turns(
            f"save with {FLOATS:,} floats in extra",
            lambda: opt.save(folder, extra),
            lambda: torch.save([opt.state_dict(), extra], Path(folder, "peer.pt")),
            3,
        )


def table(device: str) -> None:
    header("calls, ms", "shardstep", "torch", "over torch")
    for name in "gpt2", "lora":
        run(name, WORKLOADS[name].shapes, device)
    run("small", [(64,)] * 5000, device)
    with_a_long_list(device)
