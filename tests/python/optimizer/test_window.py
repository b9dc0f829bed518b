"""Accumulation windows in one process."""

import contextlib
import copy

import pytest
import torch

import shardstep as ss
import shardstep.torch as sst
from support import DTYPES, all_bits, assert_close, plain_adamw, state


@pytest.mark.parametrize(
    "as_count", [int, torch.tensor, lambda n: torch.tensor([n], dtype=torch.int32, device="cpu")]
)
def test_a_window_is_a_mean_over_tokens(device, as_count):
    opt = plain_adamw({"w": torch.ones(1)}, loss_scale=8)
    for _ in range(2):
        assert opt.window is None
        opt.accumulate({"w": torch.tensor([32.0])}, count=as_count(1))
        opt.accumulate({"w": torch.zeros(1)}, count=as_count(3))
        assert (opt.window.count, opt.window.micro_batches) == (4, 2)
        assert opt.step().grad_norm == 1
    assert_close(state(opt, "w")["exp_avg"], 0.19)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_are_float32_and_in_logical_order(device, dtype):
    batches = torch.randn(300, 100, 90, dtype=dtype).mT
    opt = ss.Optimizer([ss.Group({"w": torch.ones(90, 100, dtype=dtype)}, ss.Muon(momentum=0))])
    for gradient in batches:
        opt.accumulate({"w": gradient})
    opt.step()
    assert_close(state(opt, "w")["momentum_buffer"], batches.double().mean(0), atol=3e-7)


def test_counts_have_64_bits(device, tmp_path):
    opt = plain_adamw({"w": torch.ones(1)})
    opt.accumulate({"w": torch.tensor([2.0**60])}, count=2**60)
    opt.accumulate({})
    opt.save(tmp_path)
    opt.load(tmp_path)
    assert (opt.window.count, opt.step().grad_norm) == (2**60 + 1, 1)


def test_an_unused_weight_stays_absent_and_a_late_one_starts_from_zero(device):
    opt = plain_adamw({name: torch.ones(1) for name in "ab"})
    opt.accumulate({"a": torch.ones(1), "b": torch.ones(1)})
    opt.step()
    before = all_bits(opt)["a"]
    opt.accumulate({})
    opt.accumulate({"b": torch.tensor([6.0])})
    assert opt.step().grad_norms == {"a": 0, "b": 3}
    assert all_bits(opt)["a"] == before


@pytest.mark.parametrize(
    ("value", "count", "skip", "reason"),
    [
        (1, 0, False, "empty"),
        (torch.nan, 0, False, "empty"),
        (1, 1, True, "requested"),
        (torch.nan, 1, False, "nonfinite"),
    ],
)
def test_a_skip_empties_the_window_too(device, value, count, skip, reason):
    opt = plain_adamw({"w": torch.ones(1)})
    opt.accumulate({"w": torch.full((1,), float(value))}, count=count)
    with pytest.warns(RuntimeWarning) if reason == "nonfinite" else contextlib.nullcontext():
        assert (opt.step(skip=skip).reason, opt.skipped_steps, opt.window) == (reason, 1, None)
    opt.accumulate({"w": torch.tensor([5.0])})
    assert opt.step().grad_norm == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda opt: opt.step({"w": torch.ones(1)}), ValueError, "while a window is open"),
        (lambda opt: setattr(opt, "loss_scale", 2), ValueError, "fixed at 1.0"),
        (
            lambda opt: opt.accumulate({"w": torch.ones(2)}),
            ValueError,
            'accumulate: gradient of "w"',
        ),
        (lambda opt: opt.accumulate({"w": torch.ones(1)}, count=-1), ValueError, "count is -1"),
        (lambda opt: opt.accumulate({"w": torch.ones(1)}, count=1.5), TypeError, "count is 1.5"),
        (
            lambda opt: opt.accumulate({"w": torch.ones(1)}, count=torch.ones(1)),
            TypeError,
            "float32",
        ),
    ],
)
def test_a_refused_call_leaves_the_window_as_it_was(device, call, error, message):
    opt = plain_adamw({"w": torch.ones(1)})
    opt.accumulate({"w": torch.tensor([6.0])}, count=2)
    with pytest.raises(error, match=message):
        call(opt)
    assert (opt.window, opt.step().grad_norm) == (ss.Window(2, 1), 3)


@pytest.mark.gpu
def test_a_negative_count_on_the_device_skips_the_step(cuda):
    opt = plain_adamw({"w": torch.ones(1)})
    for count in (5, -1, 5):
        opt.accumulate({"w": torch.ones(1)}, count=torch.tensor(count))
    assert opt.step().reason == "empty"


def test_the_torch_adapter_takes_and_clears_the_gradients(device):
    weight = torch.nn.Parameter(torch.ones(1))
    opt = sst.AdamW([weight], lr=0.1, weight_decay=0)
    for slope, tokens in [(4, 1), (0, 3)]:
        (slope * weight).sum().backward()
        opt.accumulate(count=tokens)
        assert weight.grad is None
        opt.state[weight]["exp_avg"] = opt.state[weight]["exp_avg"].clone()
    other = {"params": [torch.ones(1, requires_grad=True)]}
    for call in (opt.state_dict, lambda: copy.deepcopy(opt), lambda: opt.add_param_group(other)):
        with pytest.raises(ValueError, match="window is open"):
            call()
    opt.step()
    assert (opt.report.grad_norm, opt.window) == (1, None)
    assert_close(weight, 0.9)


def test_a_backward_pass_that_was_not_accumulated_is_an_error(device):
    weight = torch.nn.Parameter(torch.ones(1))
    opt = sst.AdamW([weight])
    (2 * weight).sum().backward()
    opt.accumulate()
    (4 * weight).sum().backward()
    with pytest.raises(ValueError, match="while a window is open"):
        opt.step()
    opt.accumulate()
    opt.step()
    assert opt.report.grad_norm == 3
