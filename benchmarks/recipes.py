"""What each option adds to a step, in float32 with clipping."""

from typing import Any

import torch

import shardstep.torch as sst
from timing import Model, header, row
from workloads import WORKLOADS

RECIPE = {"normuon_beta": 0.95, "cautious_decay": True}
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("AdamW", "llama1b", {"spike_sigmas": 6}),
    ("AdamW", "gpt2", {"spike_sigmas": 6}),
    ("AdamW", "llama1b", {"track_norms": True}),
    ("AdamW", "gpt2", {"track_norms": True}),
    ("Muon", "llama1b", RECIPE),
    ("Muon", "llama1b", RECIPE | {"normuon_axis": "longer"}),
    ("Muon", "gpt2", RECIPE),
]


def run(rule: str, name: str, options: dict[str, Any]) -> None:
    """The two take turns on the same weights."""
    workload = WORKLOADS[name]
    model = Model(workload.matrices if rule == "Muon" else workload.shapes, torch.float32, "cuda")
    both = [getattr(sst, rule)(model.params, max_grad_norm=1.0, **each) for each in ({}, options)]
    for _ in range(128 if "spike_sigmas" in options else 0):  # A full history.
        both[1].step()
    times = [model.time(opt.step)[1] for opt in both * 2]
    if any(opt.skipped_steps for opt in both):
        raise SystemExit("a step was skipped, so its time means nothing")
    plain, further = min(times[::2]), min(times[1::2])
    shown = ", ".join(f"`{key}={value!r}`" for key, value in options.items())
    row(f"{rule}, {name}", shown, f"{plain:.3f}", f"{further:.3f}", f"{further / plain:.3f}")


def table() -> None:
    header("ms", "option", "without", "with", "ratio")
    for case in CASES:
        run(*case)
