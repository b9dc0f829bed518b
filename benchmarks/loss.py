"""The example's loss under each recipe, and under torch's Muon and AdamW, over several seeds."""

import functools
import importlib
import statistics
import sys
from pathlib import Path

import torch

from timing import header, row

STEPS, LAST, SEEDS = 300, 50, 4
VARIANTS: dict[str, dict[str, object]] = {
    "basic routing": {"routing": "basic"},
    "careful routing": {},
    "careful, cautious decay": {"cautious_decay": True},
    "careful, NorMuon": {"normuon_beta": 0.95},
    "careful, both": {"normuon_beta": 0.95, "cautious_decay": True},
}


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
    makers = {"torch": example["TorchOptimizers"]} | {
        label: functools.partial(example["make_optimizer"], **options)
        for label, options in VARIANTS.items()
    }
    for label, make in makers.items():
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
