"""Memory over many steps. SHARDSTEP_STEPS sets how many."""

import gc
import os

import pytest
import torch

import shardstep.torch as sst
from support import used_outside_torch


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.alone
@pytest.mark.filterwarnings("ignore:shardstep skipped")
def test_memory_is_flat_over_a_long_run(device):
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
        on_device = used_outside_torch() + torch.cuda.memory_reserved() if device == "cuda" else 0
        readings.append((resident_bytes(), on_device))
    assert opt.skipped_steps == 20 + -(-steps // 100)
    assert readings[1][0] - readings[0][0] < 256 << 10
    assert readings[1][1] == readings[0][1]


@pytest.mark.alone
@pytest.mark.filterwarnings("ignore:shardstep skipped")
@pytest.mark.parametrize("offload", [None, "all"])
def test_memory_is_flat_with_compact_state_and_background_saves(device, tmp_path, offload):
    def start():
        layers = torch.nn.Embedding(4096, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 2)
        model = torch.nn.Sequential(*layers).bfloat16()
        options = {"moments": "packed", "master_bits": 24, "normuon_beta": 0.9, "offload": offload}
        return model, sst.Muon.for_model(model, spike_sigmas=6, track_norms=True, **options)

    (model, opt), readings = start(), []
    sets = [[torch.randn_like(param) for param in model.parameters()] for _ in range(2)]
    for count in 1000, int(os.environ.get("SHARDSTEP_STEPS", 2000)):
        for step in range(count):
            torch.autograd.backward(list(model.parameters()), sets[step % 2])
            if step % 100 == 0:
                opt.save(tmp_path, wait=False)
            opt.step()
            opt.zero_grad()
        opt.save(tmp_path, wait=False).result()
        on_device = used_outside_torch() + torch.cuda.memory_reserved() if device == "cuda" else 0
        readings.append((resident_bytes(), on_device))
    # A snapshot takes 0.3 MiB, so one that was lost with each save would show.
    assert readings[1][0] - readings[0][0] < 4 << 20
    assert readings[1][1] == readings[0][1]
    other, resumed = start()
    resumed.load(tmp_path)
    assert all(map(torch.equal, other.parameters(), model.parameters()))
