"""Host memory running out, forks, and long runs. SHARDSTEP_STEPS sets how long."""

import gc
import os

import pytest
import torch

import shardstep.torch as sst
from support import run_python

SHORT_OF_MEMORY = """
import contextlib, resource, sys, numpy as np, shardstep as ss

@contextlib.contextmanager
def short_of_memory():
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), before[1]))
    try:
        yield
    except (MemoryError, ss.CheckpointError) as error:
        print(isinstance(error, ss.Error), error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)

def make(weight, **options):
    return ss.Optimizer([ss.Group({"w": weight}, ss.AdamW(lr=0.1, weight_decay=0, **options))])

weight, gradient = np.ones((2, 1 << 25), np.float32)
opt = make(weight)
make(gradient.copy(), amsgrad=True).save(sys.argv[1])
with short_of_memory():
    exec(sys.argv[2])
opt.groups[0].rule.amsgrad = False
assert not opt.step({"w": gradient}).skipped and opt.skipped_steps == 0
assert np.allclose(weight, 0.9)
"""


@pytest.mark.parametrize(
    "call",
    [
        "make(weight)",
        "opt.groups[0].rule.amsgrad = True; opt.step({'w': gradient})",
        "opt.accumulate({'w': gradient})",
        "opt.load(sys.argv[1])",
    ],
    ids=["constructor", "step", "accumulate", "load"],
)
def test_running_out_of_host_memory_leaves_the_optimizer_usable(tmp_path, call):
    printed = run_python("-c", SHORT_OF_MEMORY, tmp_path, call).stdout
    assert printed.startswith("True")
    assert "allocate" in printed or "memory" in printed


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_may_fork_after_our_threads_have_started(device):
    model = torch.nn.Linear(600, 600)
    opt = sst.Muon([model.weight])
    with torch.device("cpu"):
        loader = torch.utils.data.DataLoader(
            torch.ones(2, 600), num_workers=2, multiprocessing_context="fork", timeout=60
        )
        norms = []
        for _ in range(3):
            for x in loader:
                model(x.to(device)).sum().backward()
                opt.step()
                opt.zero_grad()
                norms.append(opt.report.grad_norm)
    assert norms == [600] * 6


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.filterwarnings("ignore:shardstep skipped")
def test_host_memory_is_flat_over_a_long_run(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    opt = sst.Muon.for_model(model, max_grad_norm=1, loss_scale="dynamic")
    assert opt.loss_scale == 65536
    sets = [[torch.randn_like(param) for param in model.parameters()] for _ in range(2)]
    steps, readings = int(os.environ.get("SHARDSTEP_STEPS", 20_000)), []
    for count in 2000, steps:
        for step in range(count):
            for param, gradient in zip(model.parameters(), sets[step % 2], strict=True):
                param.grad = gradient
            if step % 7 == 0:
                opt.accumulate()
            opt.step(skip=step % 100 == 0)
        readings.append(resident_bytes())
    assert opt.skipped_steps == 20 + -(-steps // 100)
    assert readings[1] - readings[0] < 256 << 10
