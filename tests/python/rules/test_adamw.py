import itertools

import pytest
import torch

import reference
import shardstep as ss
from support import DTYPES, all_bits, assert_close, bits, master, plain_adamw, state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"maximize": True},
        {"betas": (0, 0), "eps": 0.1, "weight_decay": 2},
    ],
    ids=str,
)
def test_every_mix_of_dtypes_follows_float64(device, options):
    cases = list(itertools.product(DTYPES, DTYPES, [(7,), (130, 132), (3, 5463)]))
    weights = {str(case): torch.randn(case[2], dtype=case[0]) for case in cases}
    expected = {
        name: reference.AdamW(weight, lr=0.01, **options) for name, weight in weights.items()
    }
    opt = ss.Optimizer(
        [ss.Group(weights, ss.AdamW(lr=0.01, **options))], max_grad_norm=300, loss_scale=8
    )
    for size in [8, 1, 30, 2, 8]:
        gradients = {str(case): size * torch.randn(case[2], dtype=case[1]) for case in cases}
        clipped, norm = reference.guard(gradients.values(), 300, 8)
        assert opt.step(gradients).grad_norm == pytest.approx(norm, rel=1e-6)
        for each, gradient in zip(expected.values(), clipped, strict=True):
            each.step(gradient)
    for name, weight in weights.items():
        entry = state(opt, name)
        assert_close(master(weight, entry), expected[name].weight)
        assert_close(entry["exp_avg"], expected[name].first, atol=3e-7)
        assert_close(entry["exp_avg_sq"], expected[name].second, atol=0)
        assert_close(weight, expected[name].weight, rtol=torch.finfo(weight.dtype).eps / 2 + 1e-6)
        assert entry["step"] == 5


@pytest.mark.parametrize("key", ["foreach", "fused", "capturable"])
def test_torchs_choices_of_kernel_change_no_bit(device, key):
    weight, gradient = torch.randn(2, 99)
    opts = [
        ss.Optimizer([ss.Group({"w": weight.clone()}, ss.AdamW(**options))])
        for options in ({}, {key: True}, {key: False})
    ]
    for opt in opts:
        opt.step({"w": gradient})
    assert all_bits(opts[0]) == all_bits(opts[1]) == all_bits(opts[2])


def test_each_tensor_counts_its_own_steps(device):
    a, b, one = torch.ones(1), torch.ones(1), torch.ones(1)
    opt = plain_adamw({"a": a, "b": b})
    opt.step({"a": one})
    opt.step({"a": one, "b": one})
    assert_close(torch.cat([a, b]), [0.8, 0.9])


def test_the_step_count_has_64_bits(device):
    opt = plain_adamw({"w": torch.ones(1)})
    state(opt, "w")["step"].fill_(2**40)
    opt.step({"w": torch.ones(1)})
    assert state(opt, "w")["step"].item() == 2**40 + 1


def test_options_may_change_between_steps(device):
    weight = torch.ones(1)
    opt = plain_adamw({"w": weight})
    opt.step({"w": torch.ones(1)})
    opt.groups[0].rule.lr = 0.5
    opt.groups[0].rule.amsgrad = True
    opt.step({"w": torch.ones(1)})
    assert_close(weight, 0.4)
    assert state(opt, "w")["step"] == 2
    assert_close(state(opt, "w")["max_exp_avg_sq"], 1 - 0.999**2)


def test_no_eps_and_no_gradient_give_no_nan(device):
    weight = torch.ones(2)
    ss.Optimizer([ss.Group({"w": weight}, ss.AdamW(lr=0.1, eps=0, weight_decay=0))]).step(
        {"w": torch.tensor([0.0, 1])}
    )
    assert_close(weight, [1, 0.9])


@pytest.mark.parametrize(
    ("dtype", "final"), [(torch.bfloat16, 0.8984375), (torch.float16, 0.89990234375)]
)
def test_small_updates_add_up_in_sixteen_bit_weights(device, dtype, final):
    weight, gradient = torch.ones(1, dtype=dtype), torch.ones(1, dtype=dtype)
    opt = ss.Optimizer([ss.Group({"w": weight}, ss.AdamW(lr=1e-4, weight_decay=0))])
    for _ in range(1000):
        opt.step({"w": gradient})
    assert weight.item() == final
    assert_close(state(opt, "w")["exp_avg_sq"], 1 - 0.999**1000, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("rule", [ss.AdamW(lr=1e-3), ss.Muon(lr=1e-3)], ids=["adamw", "muon"])
def test_masters_have_the_bits_of_float32_weights(device, rule, dtype):
    narrow = torch.randn(96, 100, dtype=dtype)
    wide = narrow.float()
    opts = [ss.Optimizer([ss.Group({"w": weight}, rule)]) for weight in (narrow, wide)]
    for gradient in torch.randn(10, 96, 100):
        for opt in opts:
            opt.step({"w": gradient})
    assert bits(master(narrow, state(opts[0], "w"))) == bits(wide)


def test_ties_round_away_from_zero_and_join_again(device):
    weight = torch.tensor([0x3F80, 0x3F81], dtype=torch.int16).view(torch.bfloat16)
    # A step of 2^-8 from there is the tie.
    opt = ss.Optimizer(
        [ss.Group({"w": weight}, ss.AdamW(lr=2**-8, betas=(0, 0), eps=0, weight_decay=0))]
    )
    for gradient in (-torch.ones(2), torch.zeros(2)):
        opt.step({"w": gradient})
        assert weight.view(torch.int16).tolist() == [0x3F81, 0x3F82]
        assert master(weight, state(opt, "w")).view(torch.int32).tolist() == [
            0x3F808000,
            0x3F818000,
        ]


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0])
def test_an_overwritten_weight_is_honoured(device, dtype, value):
    weight = torch.randn(512, dtype=dtype)
    opt = plain_adamw({"w": weight})
    opt.step({"w": torch.ones(512)})
    weight.fill_(value)
    opt.step({"w": torch.ones(512)})
    assert_close(
        master(weight, state(opt, "w")), value - 0.1, atol=value * torch.finfo(dtype).eps / 2 + 1e-7
    )


def test_bfloat16_takes_ten_bytes_of_state_a_parameter(device):
    opt = plain_adamw({"w": torch.ones(1000, dtype=torch.bfloat16)})
    assert sum(value.nbytes for value in state(opt, "w").values()) == 10 * 1000 + 8
