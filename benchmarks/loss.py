"""The example's loss under shardstep and under torch's Muon and AdamW, over several seeds."""

import importlib
import statistics
import sys
from pathlib import Path

import torch

from timing import header, row

STEPS, LAST, SEEDS = 300, 50, 4


def table(device: str) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    example = vars(importlib.import_module("train"))
    letters, data = example["encode"](example["read_text"](None))
    data = data.to(device)
    header(
        f"mean loss of steps {STEPS - LAST + 1} to {STEPS}",
        *(f"seed {seed}" for seed in range(SEEDS)),
        "mean",
    )
    for label, make in (
        ("shardstep", example["make_optimizer"]),
        ("torch", example["TorchOptimizers"]),
    ):
        results = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            model = example["GPT"](len(letters)).to(device)
            opt, losses = make(model), []
            for step in range(1, STEPS + 1):
                example["decay"](opt, step, STEPS)
                losses.append(example["backward"](model, data))
                opt.step()
            results.append(float(torch.stack(losses[-LAST:]).mean()))
        row(label, *(f"{loss:.4f}" for loss in [*results, statistics.mean(results)]))
