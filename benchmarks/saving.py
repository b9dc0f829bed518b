"""The training time that a save costs, beside torch's `async_save`."""

import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import async_save

import shardstep.torch as sst
from timing import header, row

LAYERS, WIDTH, TOKENS, TURNS = 30, 4096, 8192, 3
Saver = Callable[[], "Future[Any] | None"]


class Training:
    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
            self.batch = torch.randn(TOKENS, WIDTH)
        self.opt = sst.AdamW(self.layers.named_parameters(), lr=1e-5)

    def iterate(self) -> None:
        """It reads its loss, as a loop that logs does, so the host cannot run far ahead."""
        hidden = self.batch
        with torch.autocast("cuda", torch.bfloat16):
            for layer in self.layers:
                hidden = hidden + layer(nn.functional.rms_norm(hidden, (WIDTH,)))
        loss = hidden.square().mean()
        torch.autograd.backward(loss)
        self.opt.step()
        self.opt.zero_grad()
        loss.item()

    def seconds_each(self) -> float:
        start = time.perf_counter()
        for _ in range(20):
            self.iterate()
        return (time.perf_counter() - start) / 20

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {name: each.detach() for name, each in self.layers.named_parameters()}
        for index, entry in self.opt.state_dict()["state"].items():
            found |= {f"{key}{index}": value for key, value in entry.items()}
        return found

    def cost_of(self, save: Saver) -> tuple[float, float, float]:
        """Return the seconds of the call, until the files are written, and lost meanwhile."""
        before, start, count = self.seconds_each(), time.perf_counter(), 0
        saving = save()
        called = time.perf_counter() - start
        while saving and not saving.done():
            self.iterate()
            count += 1
        written = time.perf_counter() - start
        if saving:
            saving.result()
        return called, written, written - count * (before + self.seconds_each()) / 2


def table() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing")
    run = Training()
    run.seconds_each()
    size = sum(each.nbytes for each in run.tensors().values())
    header(
        f"saving {size / 1e9:.1f} GB, s", "the call", "until written", "lost", "lost by the first"
    )
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        folder = Path(temporary) / "saved"
        expected = run.layers[0].state_dict()["weight"].clone()
        run.opt.save(folder, wait=False)
        run.iterate()
        run.opt.load(folder)
        if not torch.equal(run.layers[0].state_dict()["weight"], expected):
            raise SystemExit("the checkpoint does not hold the moment of the call")
        run.opt = sst.AdamW(run.layers.named_parameters(), lr=1e-5)  # Without a snapshot.

        def theirs(**options: Any) -> Saver:
            writer = FileSystemWriter(folder, **options)
            return lambda: async_save(run.tensors(), storage_writer=writer, no_dist=True)  # type: ignore[return-value]

        contenders: dict[str, Saver] = {
            "shardstep, `wait=False`": lambda: run.opt.save(folder, wait=False),
            "shardstep": lambda: run.opt.save(folder),
            "`async_save`": theirs(),
            "`async_save`, pinned, 8 threads": theirs(cache_staged_state_dict=True, thread_count=8),
        }
        for who, save in contenders.items():
            shutil.rmtree(folder)
            first, *later = (run.cost_of(save) for _ in range(TURNS))
            row(who, *map(statistics.median, zip(*later, strict=True)), first[2])
