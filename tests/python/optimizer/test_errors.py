"""Bad input is named, and changes nothing."""

import math
import pickle
import re

import pytest
import torch

import shardstep as ss
from support import all_bits, plain_adamw


def two_groups():
    muon = ss.Group({"w": torch.randn(8, 4)}, ss.Muon())
    return ss.Optimizer([muon, ss.Group({"b": torch.randn(4, 8)}, ss.AdamW())])


def assert_refused(opt, error, message, gradients, skip=False):
    before = all_bits(opt)
    with pytest.raises(error, match=re.escape(message)) as caught:
        opt.step({"w": torch.ones(8, 4), **gradients}, skip=skip)
    assert isinstance(caught.value, ss.Error)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
    assert (all_bits(opt), opt.skipped_steps) == (before, 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: torch.ones(8, 4),
            ValueError,
            'step: gradient of "b" has shape (8, 4), expected (4, 8)',
        ),
        (lambda: torch.ones(4, 8).double(), TypeError, '"b" has dtype float64, expected float32'),
        (lambda: torch.ones(4, 8) * 1j, TypeError, '"b" has dtype complex64'),
        (lambda: torch.ones(4, 8).long(), TypeError, '"b" has dtype int64'),
        (lambda: torch.ones(4, 8).to_sparse(), TypeError, '"b" is sparse'),
        (lambda: torch.ones(4, 8, device="meta"), TypeError, '"b" cannot be exported'),
        (lambda: [1.0], TypeError, '"b" is [1.0], expected a tensor'),
    ],
)
def test_bad_gradients(device, make, error, message):
    assert_refused(two_groups(), error, message, {"b": make()})


def test_an_unknown_name_is_shown_as_text(device):
    assert_refused(
        two_groups(), ValueError, r'no parameter is named "\x1b[2J"', {"\x1b[2J": torch.ones(1)}
    )


def test_a_gradient_inside_another_weight(device):
    opt = two_groups()
    assert_refused(opt, ValueError, 'overlaps the weight "w"', {"b": opt.groups[0].params["w"].t()})


@pytest.mark.gpu
def test_tensors_on_two_devices(cuda):
    assert_refused(
        two_groups(), ValueError, '"b" is on device cpu', {"b": torch.ones(4, 8, device="cpu")}
    )
    with pytest.raises(ValueError, match='"b" is on device cpu'):
        plain_adamw({"a": torch.ones(1), "b": torch.ones(1, device="cpu")})


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("group", "options", "error", "message"),
    [
        (0, {"lr": -1}, ValueError, "group 0: lr is -1"),
        (0, {"lr": 3e38}, ValueError, "lr"),
        (0, {"lr": 1e30, "weight_decay": 1e30}, ValueError, "weight_decay"),
        (0, {"weight_decay": -1}, ValueError, "group 0: weight_decay is -1"),
        (0, {"eps": -1}, ValueError, "group 0: eps is -1"),
        (0, {"momentum": -0.5}, ValueError, "momentum is -0.5"),
        (0, {"ns_coefficients": (math.nan, 0, 0)}, ValueError, "ns_coefficients"),
        (0, {"momentum": 1}, ValueError, "momentum is 1, expected a number in [0, 1)"),
        (0, {"ns_steps": 10**9}, ValueError, "ns_steps is 1000000000"),
        (0, {"ns_steps": 2.5}, TypeError, "ns_steps is 2.5"),
        (0, {"ns_coefficients": (1, 2)}, ValueError, "ns_coefficients is (1, 2)"),
        (0, {"ns_coefficients": (9, 9, 9)}, ValueError, "ns_coefficients diverge"),
        (0, {"ns_coefficients": "polar"}, ValueError, "'polar_express'"),
        (0, {"adjust_lr_fn": "rms"}, ValueError, "adjust_lr_fn is 'rms'"),
        (0, {"matrices": "stack"}, ValueError, "expected None, 'flatten' or 'batch'"),
        (0, {"split": [4, 3]}, ValueError, "split"),
        (0, {"split": [9, -1]}, ValueError, "split"),
        (1, {"lr": math.nan}, ValueError, "group 1: lr is nan"),
        (1, {"lr": "0.1"}, TypeError, "lr is '0.1', expected a number"),
        (1, {"lr": 1e30, "weight_decay": 1e30}, ValueError, "weight_decay"),
        (1, {"betas": (0.9, 1)}, ValueError, "[0, 1)"),
        (1, {"betas": (1, 0.9)}, ValueError, "[0, 1)"),
        (1, {"betas": (-0.5, 0.9)}, ValueError, "[0, 1)"),
        (1, {"weight_decay": -1}, ValueError, "group 1: weight_decay is -1"),
        (1, {"eps": 1e39}, ValueError, "eps is 1e+39"),
        (1, {"betas": 0.9}, TypeError, "betas is 0.9, expected two numbers"),
        (1, {"eps": -1e-8}, ValueError, "eps is -1e-08"),
        (1, {"differentiable": True}, ValueError, "differentiable"),
        (None, {"max_grad_norm": -1}, ValueError, "max_grad_norm is -1"),
        (None, {"max_grad_norm": math.nan}, ValueError, "max_grad_norm is nan"),
        (None, {"loss_scale": -2}, ValueError, "loss_scale is -2"),
        (None, {"loss_scale": 1e39}, ValueError, "loss_scale is 1e+39"),
        (None, {"loss_scale": 0}, ValueError, "loss_scale is 0"),
        (None, {"loss_scale": 1e-40}, ValueError, "loss_scale is 1e-40"),
        (None, {"nonfinite": "ignore"}, ValueError, "expected 'skip' or 'error'"),
    ],
)
def test_bad_options(device, group, options, error, message, skip):
    opt = two_groups()
    for key, value in options.items():
        setattr(opt if group is None else opt.groups[group].rule, key, value)
    assert_refused(opt, error, message, {"b": torch.ones(4, 8)}, skip)
    with pytest.raises(error, match=re.escape(message)):
        ss.Optimizer(opt.groups, opt.max_grad_norm, opt.nonfinite, opt.loss_scale)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: {"w": x.double()}, TypeError, '"w" has dtype float64'),
        (lambda x: {"w": x * 1j}, TypeError, '"w" has dtype complex64'),
        (lambda x: {"w": x.to_sparse()}, TypeError, '"w" is sparse'),
        (lambda x: {"w": x[::2]}, ValueError, '"w" has gaps'),
        (lambda x: {"w": x.expand(2, 8)}, ValueError, "overlaps itself"),
        (lambda x: {"a": x[:5], "b": x[4:]}, ValueError, '"a" and "b" overlap'),
        (lambda x: {"w": torch._neg_view(x)}, ValueError, "negated"),
        (lambda x: {0: x}, TypeError, "expected str"),
        (lambda x: [x], TypeError, "expected a dict"),
    ],
)
def test_bad_weights(device, make, error, message):
    with pytest.raises(error, match=message):
        plain_adamw(make(torch.ones(8)))


@pytest.mark.parametrize(("shape", "message"), [((5,), "for_model"), ((2, 3, 4), "flatten.*batch")])
def test_muon_says_what_to_do_with_other_than_a_matrix(shape, message):
    with pytest.raises(ValueError, match=message):
        ss.Optimizer([ss.Group({"w": torch.ones(shape)}, ss.Muon())])


def test_an_endless_broadcast_is_refused_at_once(device):
    with pytest.raises(ValueError, match=r"at most 2\^38"):
        ss.gradient_stats({"g": torch.ones(1).expand(2**55)})


def test_a_misspelt_option_is_not_accepted():
    with pytest.raises(AttributeError):
        two_groups().groups[0].rule.learning_rate = 1


@pytest.mark.parametrize(
    ("stream", "error"), [("default", TypeError), (-1, ValueError), (7, ValueError)]
)
def test_bad_streams(device, stream, error):
    with pytest.raises(error, match="stream is"):
        two_groups().step({}, stream=stream)
