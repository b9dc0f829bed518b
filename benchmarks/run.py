"""Print shardstep's time, torch's and the hardware's floor. docs/benchmarks.md has the method."""

import argparse
import importlib

import torch

import adamw
import calls
import checkpoint
import compact
import head
import head_shapes
import iteration
import loss
import muon
import offload
import quality
import recipes
import saving
import scale
import sharding
import shardstep as ss
import training
import vocab
from timing import Call, bytes_per_ms, operations_per_ms

SLOW = "loss", "quality", "offload-largest", "trainer", "trainer-8b"


def main() -> None:
    gpu = torch.cuda.is_available()
    tables: dict[str, Call] = {
        "cpu": adamw.cpu_table,
        "plans": sharding.plan_table,
        "calls": lambda: calls.table("cuda" if gpu else "cpu"),
        "checkpoint": lambda: checkpoint.table("cuda" if gpu else "cpu"),
        "loss": lambda: loss.table("cuda" if gpu else "cpu"),
    }
    if gpu:
        tables = {
            "iteration": iteration.table,
            "offload": offload.table,
            "offload-steps": offload.steps_table,
            "offload-largest": offload.largest_table,
            "trainer": lambda: importlib.import_module("trainer").table(),  # Needs transformers.
            "trainer-8b": lambda: importlib.import_module("trainer").large_table(),
            "adamw": adamw.gpu_table,
            "muon": muon.table,
            "recipes": recipes.table,
            "compact": compact.table,
            "quality": quality.table,
            "training": training.table,
            "vocab": vocab.table,
            "head": head.table,
            "head-shapes": head_shapes.table,
            "saving": saving.table,
            "scale": scale.table,
            "ranks": sharding.real_table,
            **tables,
        }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables",
        nargs="*",
        metavar="TABLE",
        help=f"of {', '.join(tables)} (default: all but {', '.join(SLOW)})",
    )
    wanted = parser.parse_args().tables or [name for name in tables if name not in SLOW]
    if unknown := [name for name in wanted if name not in tables]:
        parser.error(f"this machine has no table {unknown[0]!r}, only {', '.join(tables)}")

    threads = ss.build_info()["cpu_threads"]
    torch.set_num_threads(threads)
    print(f"torch {torch.__version__}, {threads} CPU threads")
    for name in wanted:
        tables[name]()
    if gpu:
        print(
            f"\n{torch.cuda.get_device_name()}: copy {bytes_per_ms() / 1e9:.2f} TB/s, "
            f"products {operations_per_ms() / 1e9:.0f} TFLOP/s sustained"
        )


if __name__ == "__main__":
    main()
