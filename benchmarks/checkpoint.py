"""`save` and `load`, against torch.distributed.checkpoint on the same tensors."""

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

import shardstep.torch as sst
from timing import Call, Model, header, once, row
from workloads import WORKLOADS

TURNS = 3
PHASES = "save", "load from disk", "load from the page cache"


def resident(process: int | str = "self") -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def device_used() -> int:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


@contextlib.contextmanager
def watching(gauge: Callable[[], int], rises: list[float]) -> Iterator[None]:
    """Append the most MiB by which `gauge` rises meanwhile."""
    readings, done = [gauge()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(gauge())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    rises.append((max(readings) - readings[0]) / 2**20)


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reshard_memory(folder: Path) -> float:
    """Return the most MiB that the whole process holds."""
    command = ["-m", "shardstep", "reshard", str(folder), str(folder), "--world-size", "6"]
    process, peak = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, resident(process.pid))
        threading.Event().wait(0.02)
    if process.returncode != 0:
        raise SystemExit("reshard failed")
    return peak / 2**20


def run(device: str, folder: Path) -> None:
    model = Model(WORKLOADS["gpt2"].shapes, torch.float32, device)
    opt = sst.AdamW(model.params)
    opt.step()
    tensors = {f"weight{i}": param.detach() for i, param in enumerate(model.params)}
    for i, entry in opt.state_dict()["state"].items():
        tensors.update({f"{key}{i}": value for key, value in entry.items() if key != "step"})

    def summary() -> list[int]:
        return [int(each.view(torch.int32).sum()) for each in tensors.values()]

    def theirs(threads: int) -> tuple[Call, Call]:
        return (
            lambda: save(tensors, storage_writer=FileSystemWriter(folder, thread_count=threads)),
            lambda: load(tensors, checkpoint_id=folder),
        )

    contenders: dict[str, tuple[Call, Call]] = {
        "shardstep": (functools.partial(opt.save, folder), functools.partial(opt.load, folder)),
        "torch": theirs(1),
        "torch, 8 threads": theirs(8),
    }
    expected = summary()
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    for turn in range(TURNS):
        for who, (saver, loader) in contenders.items():
            for phase, call in zip(PHASES, (saver, loader, loader), strict=True):
                if phase == "save":
                    # A virtual machine's idle memory is slow at first, for whoever comes first.
                    torch.ones(1 << 30, device="cpu")
                else:
                    torch._foreach_zero_(list(tensors.values()))
                if phase == "load from disk":
                    evict(folder)
                with (
                    watching(resident, figures[who, "host"]),
                    watching(device_used, figures[who, "device"]),
                ):
                    figures[who, phase].append(once(call)[1] / 1e3)
                if summary() != expected:
                    raise SystemExit(f"{who} did not bring the state back")
            if who == "shardstep" and turn == 0:
                reshard = reshard_memory(folder)
            shutil.rmtree(folder)
    for who in contenders:
        row(
            f"gpt2, {sum(each.nbytes for each in tensors.values()) / 2**30:.1f} GiB",
            who,
            *(statistics.median(figures[who, phase]) for phase in PHASES),
            *(round(max(figures[who, where])) for where in ("host", "device")),
            round(reshard) if who == "shardstep" else "",
        )


def table(device: str) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    header("checkpoint, s", "", *PHASES, "extra host MiB", "extra device MiB", "reshard's MiB")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run(device, Path(folder) / "saved")
