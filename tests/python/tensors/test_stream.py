"""Work goes on the caller's stream, and the host does not wait for it."""

import numpy as np
import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from support import assert_close, delay, plain_adamw, state

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def side(cuda):
    # A kernel's first launch may wait for the device, and would hide a missing dependency.
    matrix, vector = torch.ones(64, 64), torch.ones(64)
    groups = [ss.Group({"w": matrix}, ss.Muon()), ss.Group({"b": vector}, ss.AdamW())]
    ss.Optimizer(groups).step({"w": matrix.clone(), "b": vector.clone().fill_(1)})
    return torch.cuda.Stream()


@pytest.mark.parametrize("how", ["current", "object", "handle", "wrapped", "default given"])
def test_a_step_follows_the_stream_that_writes_its_gradients(side, how):
    weight, gradient = torch.ones(1000), torch.full((1000,), torch.nan)
    opt = plain_adamw({"w": weight})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay()
        gradient.fill_(1)
        if how in ("current", "wrapped", "default given"):
            given = ss.from_dlpack(gradient) if how == "wrapped" else gradient
            report = opt.step({"w": given}, stream=0 if how == "default given" else None)
    if how in ("object", "handle"):
        report = opt.step({"w": gradient}, stream=side if how == "object" else side.cuda_stream)
    assert not side.query()
    assert not report.skipped
    torch.cuda.synchronize()
    assert_close(weight, 0.9)


def test_a_step_returns_while_the_device_is_busy(side):
    params = [torch.nn.Parameter(torch.ones(64, 64)), torch.nn.Parameter(torch.ones(64))]
    opt = sst.Muon(
        [{"params": params[:1]}, {"params": params[1:], "algorithm": "adamw"}], max_grad_norm=1
    )
    sets = [[torch.ones_like(param) for param in params] for _ in range(4)]
    for index, gradients in enumerate(sets):
        params[0].grad, params[1].grad = gradients
        opt.param_groups[0]["lr"] *= 0.5
        opt.state[params[0]]["a wrapper's own"] = object()
        opt.step()
        if index == 0:
            first = opt.report
            delay()
    assert first.grad_norm == pytest.approx((64 * 65) ** 0.5)
    assert not torch.cuda.current_stream().query()


def test_steps_on_different_streams_stay_in_order(side):
    weight, up, down = torch.ones(1000), torch.ones(1000), -torch.ones(1000)
    opt = plain_adamw({"w": weight})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay()
        opt.step({"w": up})
    opt.step({"w": down})
    assert_close(state(opt, "w")["exp_avg"], 0.09 - 0.1)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_freed_gradient_is_not_reused_under_a_side_stream(side, adapter):
    weight = torch.ones(1 << 20, requires_grad=True)
    opt = sst.AdamW([weight], lr=0.1, weight_decay=0) if adapter else plain_adamw({"w": weight})
    weight.grad = torch.ones(1 << 20)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay()
        opt.step() if adapter else opt.step({"w": weight.grad})
    weight.grad = None
    spoilers = [torch.full((1 << 20,), torch.nan) for _ in range(4)]
    torch.cuda.synchronize()
    assert_close(weight, 0.9)
    del spoilers


def test_cupy_arrays_are_stepped_on_cupys_stream(side):
    cupy = pytest.importorskip("cupy")
    weight, gradient, ones = (
        cupy.asarray(np.full(1000, value, np.float32)) for value in (1, np.nan, 1)
    )
    opt = plain_adamw({"w": weight})
    torch.cuda.synchronize()
    with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
        delay()
        gradient.data.copy_from_async(ones.data, ones.nbytes, cupy.cuda.get_current_stream())
        report = opt.step({"w": gradient})
        assert not side.query()
        assert_close(weight.get(), 0.9)
    assert not report.skipped
    assert_close(cupy.from_dlpack(opt.state("w")["exp_avg"]).get(), 0.1)


def test_a_reversed_cupy_array():
    cupy = pytest.importorskip("cupy")
    weight = cupy.asarray(np.zeros(3, np.float32))
    plain_adamw({"w": weight[::-1]}).step({"w": cupy.asarray(np.array([1, 1, -1], np.float32))})
    assert_close(weight.get(), [0.1, -0.1, -0.1])


def test_a_cupy_view_of_the_state_follows_a_step_on_another_stream(side):
    cupy = pytest.importorskip("cupy")
    weight, gradient, seen = (cupy.asarray(np.ones(1000, np.float32)) for _ in range(3))
    opt = plain_adamw({"w": weight})
    with torch.cuda.stream(side):
        delay()
    opt.step({"w": gradient}, stream=side)
    with cupy.cuda.Stream(non_blocking=True) as other:
        view = cupy.from_dlpack(opt.state("w")["exp_avg"])
        seen.data.copy_from_async(view.data, view.nbytes, other)
        assert not side.query()
        assert_close(seen.get(), 0.1)
    assert view.data.ptr == state(opt, "w")["exp_avg"].data_ptr()
