"""How time and memory grow with ten times the tensors, and with tensors ten times as large."""

import gc
import statistics
import tempfile
from pathlib import Path

import torch

import shardstep.torch as sst
from checkpoint import device_used, resident, watching
from timing import Call, Model, header, once, row
from workloads import WORKLOADS, Shape

USUAL = WORKLOADS["lora"].shapes
SIZES: dict[str, list[Shape]] = {
    "lora": USUAL,
    "10x the tensors": USUAL * 10,
    "10x the bytes": [(r * 10, c) if r > c else (r, c * 10) for r, c in USUAL],
}
COLUMNS = "constructor", "step", "state dict and back", "save", "load", "device MiB", "host MiB"


def median_ms(call: Call) -> float:
    return statistics.median(once(call)[1] for _ in range(3))


def empty_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(kind: type[sst.AdamW | sst.Muon], shapes: list[Shape], folder: Path) -> list[float]:
    empty_cache()  # Or the model pins a larger one's blocks, whose rest the optimizer takes unseen.
    model = Model(shapes, torch.float32, "cuda")
    constructor = median_ms(lambda: kind(model.params))
    empty_cache()
    before, host = device_used(), list[float]()
    opt = kind(model.params, max_grad_norm=1.0)
    step = model.time(opt.step)[1]
    device = (device_used() - before) / 2**20
    round_trip = median_ms(lambda: opt.load_state_dict(opt.state_dict()))
    with watching(resident, host):
        save, load = (
            once(call)[1] for call in (lambda: opt.save(folder), lambda: opt.load(folder))
        )
    if opt.skipped_steps:
        raise SystemExit("a step was skipped")
    return [constructor, step, round_trip, save, load, device, *host]


def table() -> None:
    header("ms", "", *COLUMNS)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for kind in sst.AdamW, sst.Muon:
            for title, shapes in SIZES.items():
                figures = measure(kind, shapes, Path(folder))
                row(kind.__name__, title, *(x if x < 10 else round(x) for x in figures))
