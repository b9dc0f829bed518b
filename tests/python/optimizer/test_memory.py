"""Tests that count the device's memory as the driver does, or take much of it."""

from unittest import mock

import pytest
import torch

import reference
import shardstep as ss
import shardstep.torch as sst
from inside import snapshot
from support import assert_close, plain_adamw, relative_error, used_outside_torch

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.usefixtures("cuda")]


def test_memory_is_flat_over_200_steps():
    model = torch.nn.Sequential(
        torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 256), torch.nn.Linear(256, 8)
    )
    opt = sst.Muon.for_model(model, max_grad_norm=1)
    readings = []
    for steps in (3, 200):
        for _ in range(steps):
            model(torch.randn(8, 256)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        readings.append((used_outside_torch(), torch.cuda.memory_allocated()))
    assert readings[1] == readings[0]


def test_bfloat16_adamw_allocates_ten_bytes_a_parameter_and_frees_them():
    weight, gradient = torch.ones(2, 1 << 28, dtype=torch.bfloat16)
    plain_adamw({"w": weight[:8]}).step({"w": gradient[:8]})
    before = used_outside_torch()
    opt = plain_adamw({"w": weight})
    opt.step({"w": gradient})
    assert (used_outside_torch() - before) / weight.numel() == pytest.approx(10, abs=0.03)
    del opt
    assert used_outside_torch() - before <= 2 << 20


def test_a_model_larger_than_the_scratch_goes_through_it_in_waves():
    weight, gradient = torch.zeros(60, 2048, 8192), torch.randn(60, 2048, 8192)
    before = used_outside_torch()
    opt = ss.Optimizer([ss.Group({"w": weight}, ss.Muon(lr=1, matrices="batch"))])
    opt.step({"w": gradient})
    assert used_outside_torch() - before - weight.nbytes <= 2 << 30
    for index in range(0, 60, 7):
        assert relative_error(-weight[index], reference.orthogonalize(gradient[index])) <= 0.005


def test_more_than_two_billion_elements():
    weight, gradient = torch.ones(2**31 + 8), torch.zeros(2**31 + 8)
    gradient[-1] = 1
    opt = plain_adamw({"w": weight})
    assert opt.step({"w": gradient}).grad_norm == 1
    assert weight[:-1].aminmax() == (1, 1)
    gradient[-1] = torch.nan
    opt.nonfinite = "error"
    with pytest.raises(ss.NonFiniteError):
        opt.step({"w": gradient})
    assert_close(weight[-1], 0.9)
    del opt, weight, gradient
    torch.cuda.empty_cache()


def test_running_out_is_an_error_that_can_be_survived():
    with pytest.raises(MemoryError, match="bytes on cuda:0"):
        ss.zeros((1 << 45,), device="cuda:0")
    assert not plain_adamw({"w": torch.ones(1)}).step({"w": torch.ones(1)}).skipped


@pytest.mark.parametrize("call", ["constructor", "step", "accumulate", "load"])
def test_a_call_that_runs_out_leaves_the_optimizer_usable(tmp_path, call):
    weight, gradient = torch.zeros(64, 1024, 1024), torch.randn(64, 1024, 1024)
    groups = [ss.Group({"w": weight}, ss.Muon(lr=1, matrices="batch"))]
    if call == "load":  # An open window needs room for its sums.
        saved = ss.Optimizer(groups)
        saved.accumulate({"w": gradient})
        saved.save(tmp_path)
    opt = ss.Optimizer(groups)
    calls = {
        "constructor": lambda: ss.Optimizer(groups),
        "step": lambda: opt.step({"w": gradient}),
        "accumulate": lambda: opt.accumulate({"w": gradient}),
        "load": lambda: opt.load(tmp_path),
    }
    used_outside_torch()
    rest = ss.zeros((torch.cuda.mem_get_info()[0] - (200 << 20),), "uint8", "cuda")
    with pytest.raises((MemoryError, ss.CheckpointError), match="bytes on cuda:0"):
        calls[call]()
    del rest
    assert not opt.step({"w": gradient}).skipped
    assert relative_error(-weight[63], reference.orthogonalize(gradient[63])) <= 0.005


def test_under_torch_running_out_is_torchs_error_and_its_cache_serves_the_scratch():
    weight = torch.nn.Parameter(torch.zeros(64, 1024, 1024))
    opt, weight.grad = sst.Muon([weight], matrices="batch"), torch.randn_like(weight)
    before = used_outside_torch()
    opt.step()
    assert used_outside_torch() - before <= 32 << 20
    values = weight.detach().clone()
    torch.cuda.empty_cache()
    rest = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError):
        opt.step()
    assert torch.equal(weight, values)
    del rest
    opt.step()
    assert not opt.report.skipped
    torch.cuda.empty_cache()


def test_a_checkpoint_takes_no_device_memory_to_speak_of(tmp_path):
    weight = torch.randn(1 << 12, 1 << 13).T
    opt = plain_adamw({"w": weight})
    before, readings, deliver = used_outside_torch(), [], snapshot.carry

    def watching(*arguments):
        deliver(*arguments)
        free, total = torch.cuda.mem_get_info()
        readings.append(total - free - torch.cuda.memory_reserved())

    opt.save(tmp_path)
    with mock.patch.object(snapshot, "carry", watching):
        opt.load(tmp_path)
    # Each thread's buffer for the transposed weight, against 384 MiB of weight and state.
    assert max(readings) - before <= 66 << 20
    assert used_outside_torch() - before <= 2 << 20


def test_a_new_optimizer_and_a_copy_of_its_state_dict_take_no_memory():
    from accelerate.optimizer import move_to_device

    weight = torch.nn.Parameter(torch.ones(1 << 26, device="cpu"))
    before = used_outside_torch(), torch.cuda.memory_allocated()
    opt = sst.AdamW([weight])
    packed = move_to_device(opt.state_dict(), torch.device("cuda"))
    opt.load_state_dict(packed)
    assert packed["state"][0]["exp_avg"].is_cuda
    assert used_outside_torch() - before[0] <= 2 << 20
    assert torch.cuda.memory_allocated() - before[1] <= 4096
